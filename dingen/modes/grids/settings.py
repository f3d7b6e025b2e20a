"""The keys of a benchmark's file."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from dingen.config.base import Section, config_error

UNNAMED = "entry #"
MOST_TRIALS = 1000


class SweepConfig(Section):
    """A search for the best settings of each config, with the same budget for all."""

    space: dict[str, Any] = Field(default_factory=dict)
    """Config keys to tune in every config. Each has a list of values, or a range such as
    {low: 1e-4, high: 1e-2, log: true}, which also takes `integer` and `points`."""
    by_config: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Further keys to tune, under the name of a config or a method. They replace the same keys of `space`."""
    search: Literal["grid", "random", "optuna"] = "grid"
    """grid tries every combination, random draws `trials` of them, and optuna chooses them by TPE."""
    trials: int | None = Field(None, ge=1, le=MOST_TRIALS)
    """How many different settings each config tries. A grid search counts them itself."""
    seeds: list[NonNegativeInt] = Field(default_factory=lambda: [10], min_length=1)
    """The seeds of each trial, whose score is their mean. None may be among the grid's own."""
    overrides: dict[str, Any] = Field(default_factory=dict)
    """Config keys with their values for trials alone, such as a shorter pipeline.train_iter."""
    round_size: int = Field(2, ge=1)
    """Trials that Optuna proposes at once for one config. More can use more workers, but learn less from
    each other."""
    search_seed: int = Field(0, ge=0)
    """Decides which settings are drawn."""

    @model_validator(mode="after")
    def _has_a_budget(self) -> Self:
        if self.search != "grid" and self.trials is None:
            raise config_error("trials", f"is missing, and the search '{self.search}' needs it. Set it.")
        if len(set(self.seeds)) < len(self.seeds):
            raise config_error("seeds", f"is {self.seeds}. Give each seed once.")
        return self


class GridConfig(Section):
    """A benchmark: every config on every dataset, with each set of overrides and each seed."""

    exp_name: str = Field("benchmark", min_length=1)
    """Names its folder under runs/. By default, the file's name."""
    configs: dict[str, str] = Field(min_length=1)
    """Config files or zoo names: a list, or a name for each."""
    datasets: dict[str, str | dict[str, Any]] = Field(default_factory=dict)
    """A list, or a name for each. One is a path, a D4RL or Minari id, a quality of the env's own data, or
    overrides such as {env.type: gym_hopper, dataset.quality: medium}. By default, each config's own."""
    overrides: list[dict[str, Any]] = Field(default_factory=lambda: [dict[str, Any]()], min_length=1)
    """Config keys with their values, for every cell. With a list of such sections, each is tried."""
    seeds: list[NonNegativeInt] = Field(default_factory=lambda: [0], min_length=1)
    """The seeds of each combination, as a list."""
    sweep: SweepConfig | None = None
    """Tunes each combination first. `seeds` then train only the best settings, and score them."""
    workers: int | None = Field(None, ge=1)
    """Cells at once. By default as many as there are cores for, or `devices`, or room in the Ray cluster."""
    threads: int = Field(1, ge=1)
    """CPU threads for each cell."""
    devices: list[str] = Field(default_factory=list)
    """Devices that local workers take in turn, such as [cuda:0, cuda:1]. By default, each config's own."""
    ray: str | None = None
    """Run the cells on Ray: a cluster's address, or auto for the one that this machine is in."""
    gpus: float = Field(0.0, ge=0)
    """GPUs that Ray reserves for each cell. It may be a fraction."""

    @field_validator("configs", "datasets", mode="before")
    @classmethod
    def _by_name(cls, entries: Any) -> Any:
        """An entry without a name is filed under its place, and is named once its config is known."""
        entries = [entries] if isinstance(entries, str) else entries or {}
        return (
            {f"{UNNAMED}{place}": entry for place, entry in enumerate(entries)}
            if isinstance(entries, list)
            else entries
        )

    @field_validator("overrides", mode="before")
    @classmethod
    def _one_or_many(cls, entries: Any) -> Any:
        return [
            {} if entry is None else entry for entry in (entries if isinstance(entries, list) else [entries])
        ]

    @model_validator(mode="after")
    def _scores_on_fresh_seeds(self) -> Self:
        if self.sweep and (both := sorted(set(self.seeds) & set(self.sweep.seeds))):
            raise config_error(
                "sweep.seeds",
                f"has {both}, and so has `seeds`, but a winner must be scored on seeds that did not choose "
                "it. Change one of the lists.",
            )
        return self
