"""Train the arms of a study over several seeds, and report whether each helps, with error bars.

A second call continues where the first stopped. KEY is any config key, one of the study's axes, or
SEEDS, SEARCH_SEEDS, METRIC, BASELINE, TITLE or OUTPUT_DIR. The exit status is 1 if a run failed.

example:
  contreg ablate --config-file studies/my_data.yaml DATASETS.PATH my_folder SEEDS "[0, 1, 2]"
"""

import argparse
import signal

from contreg_d2.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags."""
    add = parser.add_argument
    add("--config-file", required=True, metavar="FILE", help="a study file")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--dry-run", action="store_true", help="check the configs, list the runs and estimate their time"
    )
    mode.add_argument("--report-only", action="store_true", help="report on the runs that have finished")
    place = parser.add_mutually_exclusive_group()
    place.add_argument(
        "--jobs", type=int, default=1, metavar="N", help="runs at once on this machine, sharing its threads"
    )
    place.add_argument("--slurm", action="store_true", help="submit the runs to Slurm, and wait for them")
    add(
        "--slurm-option",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a submitit parameter, such as slurm_partition=gpu or timeout_min=600; may be repeated",
    )
    add("overrides", nargs="*", metavar="KEY VALUE", help="changes to the study")


def run(args: argparse.Namespace) -> int:
    """Run the study and report on it. Returns the exit status."""
    if args.jobs < 1:
        raise UserError("--jobs must be 1 or more")
    if args.slurm_option and not args.slurm:
        raise UserError("--slurm-option needs --slurm")

    from contreg_d2.report.exports import report_output
    from contreg_d2.report.findings import cautions, findings
    from contreg_d2.report.pages import write_report
    from contreg_d2.study.estimate import time_estimate
    from contreg_d2.study.executors import LocalExecutor, SlurmExecutor, parse_slurm_options
    from contreg_d2.study.plan import Plan
    from contreg_d2.study.running import gather, list_runs, train_all
    from contreg_d2.study.spec import load_study

    parameters = parse_slurm_options(args.slurm_option)
    study = load_study(args.config_file, args.overrides)
    folder = study.output_dir
    if not args.dry_run:
        report_output(folder).clear()
    plan = Plan(study)
    if args.dry_run:
        print("\n".join(list_runs(plan)), flush=True)
        print(time_estimate(plan))
        return 0
    if not args.report_only:
        # Being told to stop should stop the runs too, as Ctrl-C does.
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            executor = SlurmExecutor(folder / "slurm", parameters) if args.slurm else LocalExecutor(args.jobs)
            train_all(plan, executor)
        finally:
            signal.signal(signal.SIGTERM, previous)
        plan = Plan(study)  # the data may have changed meanwhile, and old and new runs are no pairs
    comparison = gather(plan)
    finished = [job.finished for job in plan.trials]
    if args.report_only and not any(finished) and not any(arm.runs for arm in comparison.arms):
        raise UserError(
            f"{folder}: no run has finished with these settings; repeat the study's KEY VALUE pairs"
        )
    report = write_report(comparison, folder)
    print("", *findings(comparison), *cautions(comparison), f"Report: {report}", sep="\n")
    complete = all(finished) and not any(arm.missing for arm in comparison.arms)
    return 0 if complete or args.report_only else 1
