"""The common collectives, once each.

hixl run -n 4 examples/collectives_tour.py
"""

import numpy as np

import collectives

comm = collectives.init()
show = print if comm.rank == 0 else lambda *_: None
show("paths from rank 0:", [comm.path_to(peer) for peer in range(1, comm.size)])

gradient = np.full(1_000_000, comm.rank + 1, "float32")
comm.all_reduce(gradient, op="avg")
show("all_reduce:", gradient[:3])
show("all_gather:", comm.all_gather(np.array(comm.rank**2)))
show("all_to_all:", comm.all_to_all(10 * comm.rank + np.arange(comm.size)))
show("broadcast_value:", comm.broadcast_value({"lr": 0.1} if comm.rank == 0 else None))

token = np.empty(1, int)
right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
receiving = comm.nonblocking.recv(token, left)
comm.send(np.array([comm.rank]), right)
show("from the left:", receiving.wait())

with comm.split(comm.rank % 2) as half:
    show("sum of the even ranks:", half.all_reduce(np.array(comm.rank)))
