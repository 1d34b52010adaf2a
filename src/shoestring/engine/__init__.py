"""Running a Stack as a Plan says: the schedule, the one update, and parking."""
