"""What a run reports besides its progress: report.html, the trackers and the profile."""
