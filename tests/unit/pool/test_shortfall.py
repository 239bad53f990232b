from cluster.pool.table import TierTable


def use_in_turn(table, entries, rounds):
    for _ in range(rounds):
        for number in range(entries):
            name = f"{number:08x}"
            if name in table.entries:
                table.use([name])
            else:
                [slots] = table.allocate([1])
                table.add(name, slots)


def test_the_shortfall_is_what_a_working_set_has_over_the_tier():
    table = TierTable(1000)
    use_in_turn(table, 1600, rounds=3)
    lacking = table.shortfall.slots
    assert 600 <= lacking <= 610

    larger = TierTable(1000 + lacking)
    use_in_turn(larger, 1600, rounds=3)
    assert larger.shortfall.slots == 0 and len(larger.entries) == 1600


def test_entries_that_never_come_back_are_no_shortfall():
    table = TierTable(1000)
    use_in_turn(table, 50_000, rounds=1)
    assert table.shortfall.slots == 0
