"""Sends and receives tensors through the native mailbox. Those on a GPU go through the host."""

import threading

from torch import Tensor
from torch.utils.dlpack import to_dlpack

from shardline._backend.call import SCALARS
from shardline._backend.host import address_of, check_strided, is_plain, stage, write_back
from shardline._backend.lifetime import GroupLifetime
from shardline._backend.untraced import untraced
from shardline._backend.work import Work

ANY_RANK = -1


@untraced
class Message(Work):
    def __init__(
        self, lifetime: GroupLifetime, sends: bool, tensor: Tensor, rank: int, tag: int
    ) -> None:
        super().__init__([tensor], lifetime.spawn)
        check_strided(tensor)
        staged = (
            tensor if tensor.is_cpu and is_plain(tensor) else stage(tensor, tensor.dtype, sends)
        )
        address_of(staged)  # Refuses a freed storage.
        self._lifetime = lifetime
        self._staged = None if sends or staged is tensor else staged
        self._lock = threading.Lock()
        post = lifetime.mailbox.send if sends else lifetime.mailbox.receive
        try:
            self._message = post(
                rank, tag, SCALARS.get(tensor.dtype, 0), to_dlpack(staged.detach())
            )
        except RuntimeError as error:
            raise lifetime.fail(error) from None

    def _finish(self, limit_s: float) -> bool:
        self._lifetime.waiters.add(threading.get_ident())
        try:
            if not self._lifetime.mailbox.wait(self._message, limit_s):
                return False
        except RuntimeError as error:
            raise self._lifetime.fail(error) from None
        finally:
            self._lifetime.waiters.discard(threading.get_ident())
        with self._lock:
            if self._staged is not None:
                write_back(self._results[0], self._staged)
                self._staged = None
        return True

    def source_rank(self) -> int:
        self.wait()
        return self._message.rank()

    _source_rank = source_rank
