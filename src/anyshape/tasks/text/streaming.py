"""Turns tokens into pieces of text as they come. No piece has to be taken back."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from anyshape.tasks.text.tokenizer import LONGEST_SPACED, Tokenizer

_INCOMPLETE = "\ufffd"  # A decoder gives this for the first bytes of a character.
_CONTEXT = 4  # No character takes more tokens than this.


def text_pieces(tokenizer: Tokenizer, tokens: Iterable[int], prompt: Sequence[int] = ()) -> Iterator[str]:
    """The pieces add up to the decoded tokens. If they continue a prompt, the first keeps its leading space."""
    kept = (token for token in tokens if token not in tokenizer.skipped)
    pieces = _whole_characters(tokenizer, kept, [token for token in prompt if token not in tokenizer.skipped])
    return _cleaned(tokenizer, pieces) if tokenizer.settings.clean_up_spaces else pieces


def _whole_characters(tokenizer: Tokenizer, tokens: Iterable[int], prompt: list[int]) -> Iterator[str]:
    """A token's text depends on the one before it, so each is decoded after the tokens of the last piece."""
    tails = (prompt[-count:] for count in range(1, _CONTEXT + 1))
    window = next((tail for tail in tails if _INCOMPLETE not in tokenizer.spelling(tail)), [])
    text = tokenizer.spelling(window)
    context, sent = len(window), text
    for token in tokens:
        window.append(token)
        text = tokenizer.spelling(window)
        if not text.startswith(sent):  # Some decoders give up on a whole run of bytes while its end is incomplete.
            text = sent + tokenizer.spelling(window[context:])[len(sent) - len(tokenizer.spelling(window[:context])) :]
        if len(whole := text.rstrip(_INCOMPLETE)) > len(sent):
            yield whole[len(sent) :]
            sent = whole
            if whole == text:
                window = window[context:]
                text = tokenizer.spelling(window)
                context, sent = len(window), text
    if rest := text[len(sent) :]:
        yield rest


def _cleaned(tokenizer: Tokenizer, pieces: Iterable[str]) -> Iterator[str]:
    """Holds back the text from a space on, until enough follows it to tell whether it is to be removed."""
    held = ""
    for piece in pieces:
        end = len(held := held + piece)
        while (space := held.rfind(" ", max(0, end - LONGEST_SPACED + 1), end)) >= 0:
            end = space
        if end:
            yield tokenizer.cleaned(held[:end])
            held = held[end:]
    if held:
        yield tokenizer.cleaned(held)


def until_stop_string(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """Ends before the first stop string, and holds back text that may be the start of one."""
    held, longest = "", max(map(len, stops), default=0)
    for piece in pieces:
        held += piece
        found = [at for stop in stops if (at := held.find(stop)) >= 0]
        starts = range(max(0, len(held) - longest + 1), len(held))
        possible = (at for at in starts if any(stop.startswith(held[at:]) for stop in stops))
        if end := min(found) if found else next(possible, len(held)):
            yield held[:end]
        if found:
            return
        held = held[end:]
    if held:
        yield held


class StopStrings:
    """Tells whether a row's last token completes a stop string, which may have begun in its prompt."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], prompts: Sequence[Sequence[int]] = ()) -> None:
        self._spelling, self._stops, self._prompts = tokenizer.spelling, stops, prompts
        self._reach = max(len(stop.encode()) for stop in stops) + _CONTEXT  # A token has at least one byte.

    def __call__(self, row: int, tokens: list[int]) -> bool:
        prompt = self._prompts[row][-self._reach :] if self._prompts else ()
        tail = [*prompt, *tokens[-self._reach :]][-self._reach :]
        # The tail may begin in the middle of a character, which would spoil a whole run of bytes.
        start = next((at for at in range(_CONTEXT) if not self._spelling(tail[at:]).startswith(_INCOMPLETE)), 0)
        text, before = self._spelling(tail[start:]), self._spelling(tail[start:-1]).rstrip(_INCOMPLETE)
        known = len(before) if text.startswith(before) else len(text) - 1
        return any(stop in text[max(0, known - len(stop) + 1) :] for stop in self._stops)
