"""The process group, collectives and rank-0 helpers. Every helper also works without a group.

The names in `__all__` are public, and docs/library.md describes them. The others are for ds_train's own use.
"""

from ds_train.distributed.collectives import (
    all_arrive,
    all_gather_lists,
    all_gather_object,
    all_reduce_mean,
    all_reduce_sum,
    from_master,
    lost_a_peer,
    once_per_node,
    synchronize_params,
    together,
)
from ds_train.distributed.group import (
    extend_timeouts,
    is_alone,
    is_master,
    local_rank,
    new_group,
    rank,
    shut_down,
    world_size,
)
from ds_train.distributed.joining import free_port, initialize, join, shortage_of_devices, usable_cores
from ds_train.distributed.master_only import (
    get_logger,
    print_on_master_only,
    save_on_master,
    save_tensors,
    write_csv_on_master,
)

__all__ = [
    "all_reduce_mean",
    "get_logger",
    "initialize",
    "is_master",
    "local_rank",
    "print_on_master_only",
    "rank",
    "save_on_master",
    "synchronize_params",
    "world_size",
    "write_csv_on_master",
]
