"""The scoring of benchmarks/nan_tools.py. No tool is run here, so the reports stay held out."""

from benchmarks.nan_tools import judge
from benchmarks.reports import REPORTS
from benchmarks.reports.dropped import DROPPED


def test_each_report_has_a_label_a_cause_and_a_thread_of_its_own():
    assert all(report.lines and report.build.__doc__ for report in REPORTS)
    threads = [(*parts[3:5], int(parts[6])) for parts in (r.url.split("/") for r in REPORTS)]
    threads += [
        (*repository.split("/"), number)
        for reason in DROPPED.values()
        for repository, numbers in reason.items()
        for number in numbers
    ]
    assert len(set(threads)) == len(threads)


def test_only_a_marked_innermost_line_is_a_hit_and_any_answer_on_a_cure_is_a_false_alarm():
    report = REPORTS[0]
    marked, other = (report.file, min(report.lines)), (report.file, min(report.lines) + 1)

    def outcome(*stacks, cured=False):
        return judge(lambda *_: list(stacks), report, cured=cured)

    assert outcome([other, marked, ("library.py", 1)]) == "right"
    assert outcome([other], [marked]) == "right"
    assert outcome([marked, other]).startswith("named `")
    assert outcome([(None, None)]) == "named no line of the case"
    assert outcome() == "found nothing"
    assert outcome(cured=True) == "right"
    assert outcome([(None, None)], cured=True) == "false alarm"
