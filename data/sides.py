"""The training text and the validation text, with no document on both sides."""

from data.duplicates import find_copies, find_shared
from data.errors import UserError
from data.notes import Notes
from data.split import split_spool
from data.spool import Part, Spool


def split_plainly(spool: Spool, held_out: bool) -> tuple[Part, Part]:
    """By position alone, whatever the documents hold."""
    train, val = split_spool(spool, held_out)
    return Part(spool, train), Part(spool, val)


def split_by_content(spool: Spool, notes: Notes) -> tuple[Part, Part]:
    """Split the distinct documents. Copies of training documents stay, and those of validation documents go."""
    if spool.documents == 1:
        return split_plainly(spool, held_out=False)
    everything = spool.whole()
    is_copy = find_copies(everything)
    copy_count = int(is_copy.sum())
    distinct = everything.select(~is_copy).spool if copy_count else spool
    del is_copy
    train, val = split_plainly(distinct, held_out=False)

    starts = set(distinct.starts)
    was_cut = any(start not in starts for start, _ in val.spans)
    if not (copy_count or was_cut):
        return train, val
    if not was_cut:  # the copies of a document that was cut would bring its end back
        train = everything
    shared = find_shared(train, val)
    if shared.any():
        train = train.select(~shared)
    if copy_count:
        left_out = copy_count if was_cut else int(shared.sum()) - sum(1 for _ in val.documents())
        notes.add(
            f"{copy_count:,} of the {spool.documents:,} documents are exact duplicates of an earlier one. "
            f"{left_out:,} of them are left out, so that no document is in both the training and the validation set"
        )
    return train, val


def own_validation(spool: Spool, notes: Notes) -> Part:
    _, val = split_plainly(spool, held_out=True)
    if val.size < spool.size:
        notes.add(f"the validation text has {spool.size / 1e6:,.1f} MB, of which {val.size / 1e6:,.1f} MB are used")
    return val


def own_training(spool: Spool, val_spool: Spool, notes: Notes) -> Part:
    """Duplicates leave the training side, so that the validation set stays the one that the user chose."""
    train = spool.whole()
    shared = find_shared(train, val_spool.whole())
    if shared.all():
        raise UserError(
            "every training document is also in the validation text, so none is left to train on: "
            "give other text as --val_data, or give --data the training files alone"
        )
    if not shared.any():
        return train
    notes.add(f"{shared.sum():,} training document(s) are exact duplicates of validation documents, and are left out")
    return train.select(~shared)
