"""Train several arms over several seeds, probe every run, and write a report. Any setting given a list is an axis.
Interrupt it anywhere: the same command goes on from there.

python ablate.py
python ablate.py --posenc=rope,rope:base=500,alibi --seed=0,1,2 --data=my.txt
python ablate.py study_recall --shard=0/4
"""

import sys

from lab.cli import say, short_errors
from lab.study.grid import Study, parse

if __name__ == "__main__":  # before torch's import, so that --help and a bad flag answer at once
    with short_errors():
        STUDY = parse(sys.argv[1:], __doc__)

import signal

from lab import folder
from lab.study.plan import check, describe
from lab.study.report import write_report
from lab.study.results import collect
from lab.study.runner import run_all


def ablate(study: Study) -> int:
    """Returns the exit status: 1 if a run failed for another reason than diverging."""
    plan, options = check(study), study.options
    index, count = options.shard or (0, 1)
    mine = list(plan.jobs.values())[index::count]
    redo = [job for job in mine if job.stale and options.stale == "redo"]
    todo = [job for job in mine if not job.finished or job in redo]
    say(describe(study, plan, todo))
    if options.dry_run:
        return 0
    for job in redo:
        with folder.locked(job.run.folder):
            folder.clear(job.run.folder)
        job.stale = ""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run_all(study, plan, todo)
    except KeyboardInterrupt:
        say("interrupted. The same command goes on from here.")
        return 130
    if options.shard:
        say(f"shard {index} of {count} has ended. When all have, the same command without --shard makes the report.")
    else:
        with folder.locked(study.folder):
            print(write_report(study, collect(study, plan)))
        say(f"\nThe report is {study.folder / 'report.html'}, with report.md and results.csv beside it.")
    return int(not all(job.finished for job in mine))


if __name__ == "__main__":
    with short_errors():
        sys.exit(ablate(STUDY))
