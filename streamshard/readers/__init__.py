"""Reading in other processes, and handing what they make over in shared memory.

- Each iteration over a Loader has a connection of its own, and starts from a cursor. A reader keeps no position.
- Several readers take a rank's steps in turn, and share no lane.
- Warnings, log records, counters and errors travel with the batches, so they arrive in order.
- Once the loop has spent 2 ms a step for 0.3 s and the epoch is all in memory, the next epoch starts to load.
- A reader reuses the memory of finished loads, and frees it a second after its last iteration.
- A batch's shared memory is used again when its last tensor is gone. A loop that keeps many batches gets copies, which
  bounds that memory.
- On systems other than Linux, workers have only the pipe and torch's own shared tensors.
"""
