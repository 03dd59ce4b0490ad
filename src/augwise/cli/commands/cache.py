from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from augwise.api.cache import CacheResult


def summary(result: "CacheResult") -> list[str]:
    from augwise.progress import amount

    lines = [
        f"{amount(entry.bytes):>9}  {entry.source}, {f'at up to {entry.side} px' if entry.side else 'unpacked'}"
        for entry in result.entries
    ]
    lines += [
        f"{amount(each.bytes):>9}  {each.images:,} embeddings by {each.model} at {each.size} px"
        for each in result.embeddings
    ]
    if result.freed:
        lines.append(f"Freed {amount(result.freed)}.")
    advice = " To delete them: augwise cache --clear" if result.bytes else ""
    return [*lines, f"{amount(result.bytes)} of decoded images and embeddings in {result.folder}.{advice}"]
