def test_the_budget_stops_the_run_and_its_count_survives_a_restart(run_example):
    first = run_example("custom_callback.py")
    assert "After 100 steps: y = 3.00 x + 2.00" in first
    assert "Samples seen: 1000" in first

    second = run_example("custom_callback.py", "--resume", "--budget", 1500)
    assert "Resuming from" in second
    assert "After 150 steps" in second  # a count that began again at 0 would give 250
    assert "Samples seen: 1500" in second
