"""Settings for what comes out of a model: reports, generated text and exports."""

from shoestring.config.section import Section


class Reporting(Section):
    """Reports"""


class Sampling(Section):
    """Generation"""


class Exporting(Section):
    """Export"""
