"""Other trainers' configs, turned into our settings with a verdict on every key."""

from pathlib import Path

from shoestring.config import SECTION_OF, Config
from shoestring.contrib.importers import clm, cocktail, deepspeed
from shoestring.contrib.importers.keys import Imported, Keys
from shoestring.errors import UserError


def convert(path: Path, given: Config) -> Imported:
    """Of `given`, the row length and the worker count are used: DeepSpeed's batch sizes depend on them."""
    keys = Keys(path)
    importer = max((deepspeed, cocktail, clm), key=lambda each: keys.count_known(each.TABLE))
    is_ours = keys.values.keys() & {"data", "model"} or keys.values.keys() <= SECTION_OF.keys()
    if is_ours or not keys.count_known(importer.TABLE):
        raise UserError(
            f"{path} is not a DeepSpeed, CocktailSGD or clm_model_tuning config. "
            "A file of shoestring's own settings needs no import: give it to --config."
        )
    keys.apply(importer.TABLE)
    keys.refuse_if_any()
    keys.set([], "as given", seq_len=given.data.seq_len, workers=given.workers.workers)
    importer.derive(keys)
    return keys.result(importer.NAME)
