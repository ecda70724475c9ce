"""One round, whoever calls it: a `Setting` and the updates that the `Intake` admits go into `run`, for an `Outcome`."""
