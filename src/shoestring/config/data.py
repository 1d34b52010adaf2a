"""Settings for reading data and cutting it into steps."""

from shoestring.config.section import Section, setting


class DataSettings(Section):
    """Data"""

    seq_len: int | None = setting(None, "Tokens in a row. By default it follows the data and the model.", ge=2)
    batch_tokens: int | None = setting(
        None, "Tokens in an optimizer step, in whole rows. By default it follows the size of the data.", ge=1
    )
    holdout: float = setting(0.05, "Share of the data held out for evaluation; 0 for none.", ge=0, lt=1)
