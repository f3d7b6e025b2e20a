"""Rewards for text. They only ever read it."""

import re
import unicodedata
from collections.abc import Sequence
from fractions import Fraction

from pydantic import Field, field_validator

from dingen.errors import UserError
from dingen.prompts import Decoded, Prompt, Responses
from dingen.registry import REWARD_REGISTRY
from dingen.tasks.prompted.reward import Reward

# A minus counts unless it follows a number or a word, as in 7-3. Commas count in groups of three.
_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
_NUMBER = re.compile(rf"((?<![\w)])-)?({_DIGITS})(?:/(\d+))?", re.ASCII)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_DECORATION = re.compile(r"\\?[$€£¥]|\\[,!]")
_MOST_DIGITS = 1000


def final_number(text: str, lenient: bool) -> Fraction | None:
    r"""Return the number in the last \boxed{}, or else after the last ####, or if `lenient` the last.

    A box with several numbers holds no answer.
    """
    text = _plain(text)
    if "\\boxed{" in text:
        found = _NUMBER.findall(_up_to_closing_brace(text.rpartition("\\boxed{")[2]))
        found = found if len(found) == 1 else []
    elif "####" in text:
        found = _NUMBER.findall(text.rpartition("####")[2])[:1]
    else:
        found = _NUMBER.findall(text)[-1:] if lenient else []
    if not found or len("".join(found[0])) > _MOST_DIGITS:
        return None
    sign, digits, denominator = found[0]
    return Fraction(sign + digits.replace(",", "")) / int(denominator or 1) if int(denominator or 1) else None


def _plain(text: str) -> str:
    return _DECORATION.sub("", _LATEX_FRACTION.sub(r"\1/\2", text.replace("\u2212", "-").replace("{,}", ",")))


def _untagged(response: str) -> str:
    return response.untagged if isinstance(response, Decoded) else response


def _up_to_closing_brace(text: str) -> str:
    depth = 1
    for place, character in enumerate(text):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if not depth:
            return text[:place]
    return ""


@REWARD_REGISTRY.register("numeric_answer")
class NumericAnswer(Reward):
    r"""1 if the response's final number is the answer's, exactly. It reads \boxed{} and GSM8K's ####."""

    class Config(Reward.Config):
        """Settings of `numeric_answer`."""

        lenient: bool = True
        """Whether a response with neither mark is judged by its last number."""

    config: Config
    medium = "text"

    def check(self, prompts: Sequence[Prompt], images: object = None) -> None:
        """Refuse an answer that is not plainly one number, as 12,5 and 1 200 are not."""
        self.require_answers(prompts)
        for prompt in prompts:
            answer = prompt.answer or ""
            is_one = "\\boxed{" in answer or len(_NUMBER.findall(_plain(answer.rpartition("####")[2]))) == 1
            if not is_one or final_number(answer, lenient=True) is None:
                raise UserError(
                    f"The answer to {prompt} is {answer!r:.80}, which is not one number. "
                    "Write it like 1200.5 or after ####, or use the reward exact_match."
                )

    def __call__(self, batch: Responses) -> list[float]:
        """Compare as exact fractions, so that 1,000. is 1000 and 18.0 is 18."""
        # The digits in a special token's name are no answer.
        return [
            float(
                final_number(response, self.config.lenient) == final_number(prompt.answer or "", lenient=True)
            )
            for prompt, response in zip(batch.prompts, map(_untagged, batch.responses), strict=True)
        ]


@REWARD_REGISTRY.register("exact_match")
class ExactMatch(Reward):
    """1 if the response is the answer, apart from the amount of white space."""

    class Config(Reward.Config):
        """Settings of `exact_match`."""

        ignore_case: bool = False
        """Whether upper and lower case count as the same."""

    config: Config
    medium = "text"

    def check(self, prompts: Sequence[Prompt], images: object = None) -> None:
        """Refuse a prompt with no answer."""
        self.require_answers(prompts)

    def __call__(self, batch: Responses) -> list[float]:
        """Compare the words, with the response's special tokens and without them."""
        return [
            float(self._words(prompt.answer or "") in map(self._words, (response, _untagged(response))))
            for prompt, response in zip(batch.prompts, batch.responses, strict=True)
        ]

    def _words(self, text: str) -> list[str]:
        return unicodedata.normalize("NFC", text.casefold() if self.config.ignore_case else text).split()


@REWARD_REGISTRY.register("format")
class Pattern(Reward):
    """1 if the response holds a match of a regular expression."""

    class Config(Reward.Config):
        """Settings of `format`."""

        pattern: str = r"\\boxed\{[^}]*\}|####\s*\S"
        """The expression, in which a dot also matches a line break. By default, a marked answer."""

        @field_validator("pattern")
        @classmethod
        def _compiles(cls, pattern: str) -> str:
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"is no regular expression ({error}). Correct it.") from error
            return pattern

    config: Config
    medium = "text"

    def __call__(self, batch: Responses) -> list[float]:
        """Search each response."""
        return [float(self._matches(text)) for text in batch.responses]

    def _matches(self, response: str) -> bool:
        pattern, tag = self.config.pattern, response.closing_tag if isinstance(response, Decoded) else ""
        # A pattern that names the stop token has to see it. Any other would take it for text.
        texts = (response, response + tag) if tag in pattern.replace("\\", "") else (response,)
        return any(re.search(pattern, text, re.DOTALL) for text in texts)


@REWARD_REGISTRY.register("length")
class Length(Reward):
    """DAPO's penalty: 0 for a short response, falling linearly to -1 at a limit."""

    class Config(Reward.Config):
        """Settings of `length`."""

        limit: int = Field(256, ge=1)
        """The length in tokens from which the reward is -1."""
        ramp: int = Field(64, ge=1)
        """How many tokens before the limit it begins to fall."""

    config: Config
    medium = "text"

    def __call__(self, batch: Responses) -> list[float]:
        """Return min(0, (limit - ramp - length) / ramp), and no less than -1."""
        limit, ramp = self.config.limit, self.config.ramp
        return [max(min((limit - ramp - length) / ramp, 0.0), -1.0) for length in batch.lengths]
