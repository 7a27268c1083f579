"""The location of a sequence in the KV cache. A slot holds the keys and values of one token."""

SlotRanges = list[int]  # flattened (first slot, length) pairs, in position order


def append_slot_range(slot_ranges: SlotRanges, first_slot: int, length: int) -> None:
    """Append a range in place, merging it with the last range if they are contiguous."""
    if slot_ranges and slot_ranges[-2] + slot_ranges[-1] == first_slot:
        slot_ranges[-1] += length
    else:
        slot_ranges += first_slot, length


def truncate_slot_ranges(slot_ranges: SlotRanges, position_count: int) -> SlotRanges:
    """Return a copy of `slot_ranges` that covers only the first `position_count` positions."""
    truncated: SlotRanges = []
    for index in range(0, len(slot_ranges), 2):
        if position_count <= 0:
            break
        truncated += slot_ranges[index], min(slot_ranges[index + 1], position_count)
        position_count -= slot_ranges[index + 1]
    return truncated
