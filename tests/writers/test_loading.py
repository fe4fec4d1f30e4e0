import gzip
import json
import re

import numpy as np
import pytest

import optax_gradguard as gg
from tests.writers.runs import FIXTURE, HEADER, assert_same_history

TEXT = FIXTURE.read_text(encoding="utf-8")
STEP = '{"step":1,"norms":[3,4],"global_norm":5}'
nan, inf = np.nan, np.inf


def test_a_log_of_format_1_opens():
    """Every release must pass this. Never write the fixture anew: add one for a new format."""
    history = gg.load_history(FIXTURE)
    assert history.steps.tolist() == [0, 1, 2, 3, 5, 6, 7]
    assert history.paths == ("['bias']", "['blocks'][0]", "['blocks'][1]", "['b']")
    assert history.select("['blocks']").paths == history.paths[1:3]
    expected = [
        [nan, 0.5, 0, inf, 2, nan, nan],
        [nan, 3, 30, nan, 2, 2, 1],
        [nan, 4, 4, 4, 1, 3, 4],
        [nan, nan, nan, nan, nan, 6, 8],
    ]
    np.testing.assert_array_equal(history.norms.T, expected)
    np.testing.assert_allclose(history.global_norm[3:], [nan, 3, 7, 9], rtol=1e-6)
    assert history.verdicts[2:4].tolist() == [[2, 1, 0, 0], [3, 3, 0, 0]]
    assert history.steps[history.skipped].tolist() == [3]
    np.testing.assert_array_equal(history.bounds[1], [10, 10, 10, nan])
    np.testing.assert_array_equal(history.losses, [nan, 2.5, 2.25, nan, 1.5, 1.25, 1])
    np.testing.assert_array_equal(history.vanishing_frac[2], [1, 0, 0, nan])
    np.testing.assert_array_equal(history.mean_abs[2], [0, 30, 4, nan])
    assert history.scalars["rate"][0] == 0.5


@pytest.mark.parametrize("before", ["", TEXT], ids=["from the start", "after a resume"])
def test_a_newer_format_asks_for_an_upgrade(log, before):
    log.write_text(before + '{"format":"optax_gradguard.log","version":3,"leaves":{}}\n')
    with pytest.raises(ValueError, match=r"version 3, .* up to version 2\. Upgrade \w+\.$"):
        gg.load_history(log)


def test_in_format_1_steps_from_before_going_back_stay_in_the_line(log):
    steps = [{"step": step, "norms": [x, 0]} for step, x in [(1, 1), (2, 2), (3, 3), (2, 5)]]
    log.write_text("\n".join([HEADER, *map(json.dumps, steps)]))
    with pytest.warns(UserWarning, match="went back to step 2 .* up to 3"):
        assert gg.load_history(log).norms[:, 0].tolist() == [1, 5, 3]


def redumped(parse_int=int, **options):
    lines = (json.loads(line, parse_int=parse_int) for line in TEXT.splitlines())
    return "\n".join(json.dumps(line, **options) for line in lines).encode()


SAVED_AGAIN = {
    "byte order mark": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "blank lines": TEXT.replace("\n", "\n \n\n").encode(),
    "gzip": gzip.compress(TEXT.encode()),
    "sorted keys, no last newline": redumped(sort_keys=True),
    "whole numbers with a point": redumped(parse_int=float),
    "bare NaN": re.sub(r'"(NaN|Infinity)"', r"\1", TEXT).encode(),
    "twice over": TEXT.encode("utf-8-sig") * 2,
}


@pytest.mark.parametrize("name", SAVED_AGAIN)
def test_a_log_saved_by_another_tool_reads_the_same(log, name):
    log.write_bytes(SAVED_AGAIN[name])
    assert_same_history(gg.load_history(log), gg.load_history(FIXTURE))


@pytest.mark.parametrize("tail", ['{"step":2,"norms":[3,', "\0" * 99])
def test_a_cut_last_line_is_left_out_with_a_warning(log, tail):
    log.write_text(f"{HEADER}\n{STEP}\n{tail}")
    with pytest.warns(UserWarning, match="Line 3, the last, was cut off"):
        assert gg.load_history(log).steps.tolist() == [1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"step":2,"norms":[3,', "stops half way"),
        ("Traceback (most recent call last):", "is not JSON"),
        ("[1, 2]", "not a JSON object"),
        ('{"norms":[3,4]}', "`step`"),
        ('{"step":2.5,"norms":[3,4]}', "`step`"),
        ('{"step":2}', "no `norms`"),
        ('{"step":1,"skipped":true}', "no `norms`"),
        ('{"step":1,"exploding":[0]}', "no `norms`"),
        ('{"step":2,"norms":[3]}', "each of 2 paths, not a list of 1"),
        ('{"step":2,"norms":[3,"4"]}', "`norms`.*not '4'"),
        ('{"step":2,"norms":[3,[4]]}', "`norms`"),
        ('{"step":2,"norms":[3,1e99]}', "too large"),
        ('{"step":2,"norms":[3,4],"exploding":[2]}', "`exploding`.*0 to 1"),
        ('{"step":2,"norms":[3,4],"exploding":[-1]}', "`exploding`"),
        ('{"step":2,"norms":[3,4],"skipped":"no"}', "`skipped`"),
        ('{"step":2,"norms":[3,4],"scalars":[1]}', "`scalars`"),
        ('{"step":2,"norms":[3,4],"scalars":{"loss":"n/a"}}', "`loss`"),
        ('{"step":2,"norms":[3,4],"totals":{"nonfinite":[1]}}', "`totals.nonfinite`"),
        ('{"step":2,"norms":[3,4],"loss":1}', "unknown field 'loss'"),
        ('{"step":2,"norms":[3,4],"source":1}', "`source` 1, which no header"),
        ('{"step":2,"norms":[3,4],"reached":1}', "`reached`.*from 2"),
        ('{"step":2,"norms":[3,4],"actions":{"burn":[0]}}', "`actions`"),
        ('{"step":2,"norms":[3,4],"signals":{"weight/norm":[1]}}', "`weight/norm`"),
        ('{"step":2,"norms":[3,4],"marks":{"update/limited":[2]}}', "`update/limited`"),
        ('{"step":2,"norms":[3,4],"events":["rollback"]}', "`events`"),
        ('{"step":2,"norms":[3,4],"totals":{"actions":{}}}', "`totals.actions`"),
        (HEADER.replace('"dtype"', '"name":3,"dtype"'), "`name`.*a string"),
        (HEADER.replace('"dtype"', '"signal":"Gradients","dtype"'), "`signal`.*not 'Gradients'"),
        (HEADER.replace('"dtype"', '"signal":"update ","dtype"'), "`signal`.*not 'update '"),
        (HEADER.replace('"dtype"', '"Signal ":"update","dtype"'), "where 'signal' belongs"),
        (HEADER.replace('"dtype"', '"dry-run":true,"dtype"'), "where 'dry_run' belongs"),
        (HEADER.replace('"dtype"', '"stackd":[0],"dtype"'), "where 'stacked' belongs"),
        ('{"step":2,"norms":[3,4],"totals":{"skip":1}}', "where 'skips' belongs"),
        ('{"step":2,"norms":[3,4],"signals":{"Weight/Norm":[1,2]}}', "where 'weight/norm' belongs"),
        ('{"step":2,"norms":[3,4],"events":{"rollback ":1}}', "where 'rollback' belongs"),
        (HEADER.replace(":1", ":1e30"), "Upgrade"),
        (HEADER.replace('"b"', '"a"'), "distinct strings"),
        (HEADER.replace('"b"', "[]"), "distinct strings"),
        (HEADER.replace("float32", "int8"), "`dtype`"),
        (HEADER.replace(":1", ':"1"'), "`version`.*not '1'"),
        pytest.param('{"step":' + "9" * 5000 + "}", "too many digits", id="digits"),
        pytest.param("[" * 10**5, "deeper than the limit of 32", id="open lists"),
        pytest.param('{"a":' * 33 + "1" + "}" * 33, "deeper than the limit of 32", id="objects"),
    ],
)
def test_a_damaged_line_is_named(log, line, message):
    log.write_text(f"{HEADER}\n{STEP}\n{line}\n{STEP}\n")
    with pytest.raises(ValueError, match=f"run.jsonl, line 3 .*{message}"):
        gg.load_history(log)


def test_a_field_that_is_not_like_ours_may_be_added_to_a_header(log):
    log.write_text(HEADER.replace('"dtype"', '"comment":"seed 3","dtype"') + f"\n{STEP}")
    assert gg.load_history(log).norms.tolist() == [[3, 4]]


@pytest.mark.parametrize("fields", ['"step":1e30', '"step":-1e400', f'"step":1,"reached":{2**63}'])
def test_a_step_that_is_too_large_is_called_so(log, fields):
    log.write_text(f'{HEADER}\n{{{fields},"norms":[3,4]}}')
    with pytest.raises(ValueError, match=r"line 2: .* limit of [\d,]+ for the number of a step"):
        gg.load_history(log)


def test_an_overlong_line_is_refused_without_being_read_to_its_end(log):
    # The bytes that are not text would give another error.
    log.write_bytes(f"{HEADER}\n".encode() + b"1" * 33 * 2**20 + b"\xff")
    with pytest.raises(ValueError, match="line 2 is longer than the limit of 32 MiB"):
        gg.load_history(log)


def test_brackets_in_a_path_are_not_nesting(log):
    path = '\\"' + "[{" * 99
    log.write_text(HEADER.replace('"a"', json.dumps(path)))
    assert gg.load_history(log).paths == (path, "b")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (HEADER[:20].encode(), "ends inside its first line"),
        (STEP.encode(), "line 1 is not the header"),
        (b"\x89PNG\r\n", "not UTF-8"),
        pytest.param(gzip.compress(TEXT.encode())[:-20], "damaged gzip", id="gzip"),
    ],
)
def test_other_files_are_refused(log, content, message):
    log.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        gg.load_history(log)


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(IsADirectoryError, match="Pass the file"):
        gg.load_history(tmp_path)
