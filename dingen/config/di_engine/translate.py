"""From a DI-engine config to dingen's, with an account of what became of each key."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from dingen.config.di_engine import common, offline, online, planners, transformers
from dingen.config.di_engine.envs import D4RL
from dingen.config.di_engine.sheet import Sheet
from dingen.config.mistakes import ConfigError, Mistake
from dingen.config.overrides import flatten, overridden
from dingen.errors import nearest

# DI-engine's name for each algorithm, with dingen's and the rules.
ALGORITHMS: dict[str, tuple[str, Callable[[Sheet, D4RL], None]]] = {
    "td3_bc": ("td3bc", offline.td3_bc),
    "iql": ("iql", offline.iql),
    "bc": ("bc", offline.bc),
    "dt": ("dt", transformers.dt),
    "promptdt": ("prompt_dt", transformers.prompt_dt),
    "pd": ("diffuser", planners.diffuser),
    "metadiffuser": ("metadiffuser", planners.metadiffuser),
    "sac": ("sac", online.sac),
    "ppo": ("ppo", online.ppo),
}
# A user may add these of dingen's keys to a file of DI-engine's.
_OUR_KEYS = (
    "exp_name.",
    "seed.",
    "pipeline.",
    "hooks.",
    "loggers.",
    "evaluator.",
    "collector.",
    "dataset.path.",
)
_THEIR_COMPONENTS = ("evaluator.type", "collector.type", "evaluator.import_names", "collector.import_names")

_log = logging.getLogger(__name__)


class Translation:
    """dingen's config for one of DI-engine's.

    An override of a key that the rules read is DI-engine's, and is translated with the file. Any other is
    dingen's, and is left in `changes` to be applied to `values`.
    """

    def __init__(self, config: Mapping[str, Any], overrides: Mapping[str, Any], d4rl: D4RL) -> None:
        written, changes = flatten(config, keep_empty=True), flatten(overrides, keep_empty=True)
        ours = {
            k: v for k, v in written.items() if f"{k}.".startswith(_OUR_KEYS) and k not in _THEIR_COMPONENTS
        }
        written = {key: value for key, value in written.items() if key not in ours}
        name = str(written.get("policy.type")).removesuffix("_command")
        if str(changes.get("policy.type")) in ALGORITHMS:
            name = changes.pop("policy.type")
        if name not in ALGORITHMS:
            text = f"dingen translates DI-engine's {', '.join(ALGORITHMS)}, not '{name}'. Choose one."
            raise ConfigError.of([Mistake(("policy", "type"), text)])
        self._overridden = set(changes)
        self._sheet = sheet = Sheet(name, written, ours | changes)
        sheet.put("policy.type", ALGORITHMS[name][0], "policy.type")
        ALGORITHMS[name][1](sheet, d4rl)
        common.plumbing(sheet)
        self.changes = {
            key: value for key, value in sheet.changes.items() if not self._is_theirs(key, written)
        }
        self._keys = [key for key in sheet.given if key not in self.changes]
        self.values = overridden({}, {key: setting.value for key, setting in sheet.settings.items()})
        self.mistakes = sheet.mistakes

    def _is_theirs(self, key: str, written: Mapping[str, Any]) -> bool:
        sheet = self._sheet
        if key in sheet.read:
            return True
        is_ours = key in sheet.settings or key.endswith((".type", ".import_names"))
        return key in sheet.idle and key in written and not is_ours

    def overrides(self) -> dict[str, Any]:
        """Return the overrides alone in dingen's keys, for a run whose own settings rule."""
        theirs = self._overridden - self.changes.keys()
        if mistakes := [mistake for mistake in self.mistakes if mistake.key in theirs]:
            raise ConfigError.of(mistakes)
        settings = self._sheet.settings.items()
        translated = {key: value for key, (value, sources) in settings if theirs.intersection(sources)}
        return translated | {key: value for key, value in self.changes.items() if key in self._overridden}

    def traced(self, mistake: Mistake) -> Mistake:
        """Put a mistake in dingen's config under the key that the user wrote."""
        setting = self._sheet.settings.get(mistake.key)
        sources = [key for key in setting.sources if key in self._keys] if setting else []
        if mistake.key in self.changes or sources in ([], [mistake.key]):
            return mistake
        return replace(mistake, path=(f"{', '.join(sources)} (here {mistake.key})",))

    def announce(self) -> None:
        """Log what was mapped, what has no effect, and what is not as in DI-engine."""
        sheet = self._sheet
        _log.info("This is a DI-engine config. Its keys become:\n%s", "\n".join(self._mapped()))
        spoken_of = {key for setting in sheet.settings.values() for key in setting.sources}
        spoken_of |= {subject.partition("=")[0] for subject, _ in sheet.departures}
        idle: dict[str, list[str]] = {}
        departures = [f"{subject}: {text}" for subject, text in sheet.departures]
        for key in self._keys:
            if any(key == other or key.startswith(f"{other}.") for other in spoken_of):
                continue
            if key in sheet.read or key in sheet.idle:
                reason = sheet.idle.get(key, "dingen does so anyway")
                idle.setdefault(reason, []).append(key)
            elif sheet.given[key] != {}:
                departures.append(f"{key}: {self._unknown(key)}")
        if idle:
            lines = (f"  {', '.join(keys)}: {reason}." for reason, keys in idle.items())
            _log.info("These have no effect here:\n%s", "\n".join(lines))
        if departures:
            lines = (f"  {line}" for line in departures)
            _log.warning("These are not as in DI-engine, and may change the result:\n%s", "\n".join(lines))

    def _mapped(self) -> Iterator[str]:
        for ours, (value, sources) in self._sheet.settings.items():
            given = [key for key in sources if key in self._keys or key == "env.type"]
            defaults = [f"default of {key}" for key in sources[:1] if key not in given]
            shown = f"{value:.6g}" if isinstance(value, float) else value
            replaced = f", replaced by {self.changes[ours]}" if ours in self.changes else ""
            yield f"  {ours} = {shown}{replaced}  <- {', '.join(defaults + given) or 'no key'}"

    def _unknown(self, key: str) -> str:
        section, _, name = key.rpartition(".")
        siblings = [
            known.rpartition(".")[2] for known in self._sheet.read if known.rpartition(".")[0] == section
        ]
        match = nearest(name, sorted(siblings))
        fix = f"Did you mean '{match}'?" if match else "If it is one of dingen's, give it with -o."
        return f"This key is unknown, and is not used. {fix}"
