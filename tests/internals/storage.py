"""Waits and thresholds of reading and publishing, which no argument sets and no quick test could sit out."""


def give_up_on_locks_after(monkeypatch, seconds):
    """For the cache's lock, a dataset's lock, and the `.turn` file of a dead writer."""
    monkeypatch.setattr("streamshard.storage.cache_ledger._PATIENCE", seconds)
    monkeypatch.setattr("streamshard.storage.local.LOCK_WAIT", seconds)
    monkeypatch.setattr("streamshard.storage.conditional.LEASE_EXPIRY", seconds)


def warn_of_retries_after(monkeypatch, seconds):
    """Also forgets the warnings of earlier tests, which would hold back the next."""
    monkeypatch.setattr("streamshard.storage.retry._QUIET_SECONDS", seconds)
    monkeypatch.setattr("streamshard.storage.retry._Retrying.warned", 0)


def let_presigned_urls_age_at_once(monkeypatch):
    monkeypatch.setattr("streamshard.storage.backends.s3_presigned._REUSE_SECONDS", 0)


def wait_longer_for_stragglers(monkeypatch):
    """As long as a presigned read may wait. With less, a busy machine causes second requests."""
    monkeypatch.setattr("streamshard.storage.remote._LEAST_PATIENCE", 2.0)


def use_readers_for_small_data(monkeypatch):
    monkeypatch.setattr("streamshard.readers.sending.SMALLEST_SHARE", 0)


def never_read_the_next_epoch_ahead(monkeypatch):
    """Whether a Loader does so would otherwise depend on how fast the test's loop runs."""
    monkeypatch.setattr("streamshard.training.handover._TRAINING_SECONDS", float("inf"))
