"""Update rules, number formats and schedules, as pure functions."""
