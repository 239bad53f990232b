"""The benchmark of features leaves out no command, and says which times grow too fast."""

import typer

from cluster.cli.main import app
from scripts.features import commands
from scripts.features.rows import Row, tables, too_steep


def pair(feature, small_s, large_s):
    return [
        Row(feature, "/route", size, "tokens", seconds, "Against", 0.5)
        for size, seconds in ((100, small_s), (1000, large_s))
    ]


def test_every_command_has_a_row():
    group = typer.main.get_command(app)
    timed = {
        command.words.split()[0] for command in (*commands.ON_A_CLUSTER, *commands.WITH_EXTERNAL_PODS, *commands.ALONE)
    }
    assert set(group.list_commands(typer.Context(group))) - timed == {"serve"}  # which starts the benchmark's cluster


def test_a_time_that_grows_more_than_twelvefold_is_named():
    rows = [*pair("Steady", 0.1, 1.19), *pair("Steep", 0.1, 1.25), Row("Help", "warmpod", 1, "", 9, "Against", 1)]
    assert too_steep(rows) == ["Steep, /route: 12.5x the time"]


def test_a_features_two_sizes_share_a_line_of_its_baselines_table():
    first, second = pair("First", 0.005, 0.25), pair("Second", 1, 2)
    rows = [first[0], second[0], Row("Help", "warmpod", 1, "", 3, "Other", 1), first[1], second[1]]
    lines = [line for line in tables(rows).splitlines() if line and not line.startswith(("| Feature", "|-"))]
    assert lines == [
        "Against:",
        "| First | `/route` | 100 and 1,000 tokens | 5.0 ms and 250 ms | 50.0x | 0.01x and 0.50x |",
        "| Second | `/route` | 100 and 1,000 tokens | 1.0 s and 2.0 s | 2.0x | 2.00x and 4.00x |",
        "Other:",
        "| Help | `warmpod` |  | 3.0 s |  | 3.00x |",
    ]
