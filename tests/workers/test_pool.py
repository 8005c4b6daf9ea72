from evomerge.workers.cluster.ray_pool import Batch, Job


def test_batches_that_were_begun_ahead_are_not_waited_for_twice_nor_offered_after_the_end():
    first, done, under_way, untouched, needless = (Batch(None) for _ in range(5))
    foreseen = []

    def stages():
        for batches, following in (([first], [done]), ([done], [under_way, untouched]), ([under_way, untouched], [])):
            foreseen[:] = following or [needless]
            yield batches

    job = Job(stages(), foreseen)
    assert (list(job.waiting), job.spare) == ([first], done)
    for batch in (done, under_way):
        batch.begun = True
    assert job.spare is None
    first.transcripts = done.transcripts = []
    job.advance()
    assert (job.unfinished, list(job.waiting), job.spare) == ([under_way, untouched], [untouched], needless)
    under_way.transcripts = untouched.transcripts = []
    job.advance()
    assert (job.unfinished, job.spare) == ([], None)
