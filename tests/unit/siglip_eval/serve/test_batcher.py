import asyncio
from contextlib import closing

from siglip_eval.serve.batcher import BatchQueue, DynamicBatcher


def test_a_short_request_does_not_wait_for_all_of_a_long_one():
    batches = []

    def double_inputs(inputs, _):
        batches.append(inputs)
        return [2 * value for value in inputs]

    async def submit_requests(batcher):
        one, other = BatchQueue("one", 2, double_inputs), BatchQueue("other", 2, double_inputs)
        requests = [(one, range(100)), (one, [-1]), (other, [-2])]
        # The worker starts only when all three are waiting.
        with batcher._condition:
            jobs = [asyncio.create_task(batcher.submit_inputs(*request)) for request in requests]
            await asyncio.sleep(0)
        return await asyncio.gather(*jobs)

    with closing(DynamicBatcher(1, 200, lambda *_: None)) as batcher:
        assert asyncio.run(submit_requests(batcher)) == [list(range(0, 200, 2)), [-2], [-4]]
    assert batches[:3] == [[0, -1], [-2], [1, 2]] and batcher.queued_count == 0
