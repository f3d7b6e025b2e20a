"""The `dingen` command. Each branch imports what it needs, so that help and mistakes are answered at once."""

from typing import Any

import click

from dingen.cli.messages import errors_as_messages, notices
from dingen.errors import UserError

_EXAMPLES = """\b
Examples:
  dingen -m serial_pipeline -c cheetah_vel_prompt_dt
  dingen -m serial_pipeline -c config.py -s 0 -s 1 -o policy.use_prompt=false
  dingen -m eval --run-dir DIR
  dingen -q policy prompt_dt
"""


class _Count(click.ParamType):
    name = "N"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            number = float(value)
        except ValueError:
            number = 0.0
        if not number.is_integer() or number < 1:
            self.fail(f"'{value}' is not a positive whole number such as 3000 or 1e5.", param, ctx)
        return int(number)


class _Command(click.Command):
    """A command whose errors become messages, unless it or `dingen` itself has --debug."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        _debug_option(self)

    def invoke(self, ctx: click.Context) -> Any:
        with errors_as_messages(ctx.params.pop("debug") or ctx.obj):
            return super().invoke(ctx)


class _Root(click.Group):
    """A group in which `-q KIND NAME` takes NAME as a second value of -q, not as a command."""

    command_class, group_class = _Command, type

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        for index, word in enumerate(args[:-2]):
            if word in ("-q", "--query") and not args[index + 2].startswith("-"):
                args = [*args[: index + 2], "--entry", *args[index + 2 :]]
                break
        return super().parse_args(ctx, args)


_debug_option = click.option("--debug", is_flag=True, help="Show the traceback of an error.")
_code_option = click.option(
    "-c", "--config", metavar="CONFIG", help="The config that defines the policy, if no package does."
)


@click.group(
    cls=_Root,
    invoke_without_command=True,
    no_args_is_help=False,
    epilog=_EXAMPLES,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.option(
    "-m",
    "--mode",
    metavar="MODE",
    help="serial_pipeline, distributed_pipeline, sebulba_pipeline, benchmark, collect, eval, or a plugin's.",
)
@click.option("-c", "--config", metavar="CONFIG", help="A .py, .yaml or .json file, or a zoo name.")
@click.option(
    "-s", "--seed", "seeds", type=int, metavar="SEED", multiple=True, help="Repeat it for several runs."
)
@click.option("-o", "--override", "assignments", metavar="KEY=VALUE", multiple=True, help="Set a config key.")
@click.option("--run-dir", metavar="DIR", help="The run folder. By default a new one under runs/.")
@click.option("--train-iter", type=_Count(), help="Train for this many iterations.")
@click.option("--env-step", type=_Count(), help="End an online run after this many environment steps.")
@click.option("--resume", is_flag=True, help="Continue a stopped run.")
@click.option(
    "--nproc",
    type=_Count(),
    help="Processes of distributed_pipeline (by default one a GPU), or learners of sebulba_pipeline.",
)
@click.option("-q", "--query", metavar="KIND [NAME]", help="List a registry, or show one entry's settings.")
@click.option("--entry", hidden=True)
@_debug_option
@click.version_option(None, "-v", "--version", package_name="dingen")
@click.pass_context
def main(
    context: click.Context, /, mode: str | None, query: str | None, entry: str | None, debug: bool, **run: Any
) -> None:
    """Decision making with generative models: train, evaluate and report from one config."""
    context.with_resource(notices())
    context.obj = debug
    if context.invoked_subcommand:
        return
    with errors_as_messages(debug):
        if query:
            from dingen.cli.query import show

            show(query, entry, run["config"])
        elif mode:
            from dingen.cli.modes import run_mode

            run_mode(mode, **run)
        elif any(run.values()):
            raise UserError(
                "No mode was given. Add -m serial_pipeline to train; `dingen -q pipeline` lists the rest."
            )
        else:
            click.echo(context.get_help())


@main.group()
def data() -> None:
    """Look at datasets, and convert them."""


_horizon_option = click.option("--horizon", type=_Count(), help="The time limit, for files that mark none.")
_image_size_option = click.option(
    "--image-size", type=_Count(), help="Shrink larger images until this is their longer side."
)
_column_option = click.option(
    "--column",
    "columns",
    metavar="PART=NAME,...",
    multiple=True,
    help="Which columns or keys hold a part of a step, as in observations=x,y,joint_* or reward=score.",
)


@data.command()
@click.argument("path")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@_horizon_option
@_column_option
@_image_size_option
def info(**arguments: Any) -> None:
    """Describe the dataset at PATH: a file, a folder of files, a D4RL id or a Minari id."""
    from dingen.cli.data import show_info

    show_info(**arguments)


@data.command()
@click.argument("source", metavar="SRC")
@click.argument("destination", metavar="DST")
@click.option(
    "--to", metavar="FORMAT", default="dingen", help="dingen (the default), d4rl, minari or a plugin's."
)
@_horizon_option
@_column_option
@_image_size_option
def convert(**arguments: Any) -> None:
    """Write the dataset SRC to the new place DST."""
    from dingen.cli.data import convert_dataset

    convert_dataset(**arguments)


@main.command()
@click.argument("folders", metavar="RUN_DIR...", nargs=-1, required=True)
@click.option(
    "--out",
    "outs",
    metavar="FILE",
    multiple=True,
    help="Also write a .html, .csv, .md or .tex file. Repeatable.",
)
@click.option("-c", "--config", metavar="CONFIG", help="The config that defines the env, if no package does.")
def report(**arguments: Any) -> None:
    """Compare the runs in these folders: mean, standard deviation, and interquartile mean with its CI."""
    from dingen.cli.report import show_report

    show_report(**arguments)


@main.command()
@click.argument("run_dir")
@click.option(
    "--out",
    metavar="PATH",
    required=True,
    help="A .onnx file, a .pt2 file for torch.export, or for a language model a folder.",
)
@_code_option
def export(**arguments: Any) -> None:
    """Write the trained policy of RUN_DIR in a form that acts without dingen."""
    from dingen.cli.export import export_run

    export_run(**arguments)


@main.command()
@click.argument("run_dir")
@click.option(
    "--prompt",
    "prompts",
    metavar="TEXT",
    multiple=True,
    help="A caption or a class. Repeatable. By default, every class.",
)
@click.option(
    "--out", metavar="DIR", required=True, help="A folder for the PNG files. Nothing in it is replaced."
)
@click.option("-n", "--count", type=_Count(), default=8, help="Images for each prompt. By default 8.")
@click.option("-s", "--seed", type=int, default=0, metavar="SEED", help="Decides the noise.")
@click.option(
    "--guidance", type=click.FloatRange(0), metavar="W", help="In place of the run's guidance weight."
)
@click.option("--steps", type=_Count(), help="In place of the run's denoising steps.")
@click.option("--device", default="auto", metavar="DEVICE", help="cpu, cuda or auto.")
@_code_option
def sample(**arguments: Any) -> None:
    """Draw images with the trained generator of RUN_DIR."""
    from dingen.cli.sample import write_samples

    write_samples(**arguments)


@main.command()
@click.argument("name")
def new(name: str) -> None:
    """Write a plugin package with a policy, a config and a test into the new folder NAME."""
    from dingen.cli.new import write_plugin

    write_plugin(name)
