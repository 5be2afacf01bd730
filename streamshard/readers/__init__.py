"""Reading in other processes, and handing what they make over in shared memory."""
