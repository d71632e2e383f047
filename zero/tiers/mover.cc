#include "zero/tiers/mover.h"

#include <algorithm>
#include <utility>

#include "core/base/math.h"
#include "core/device/joint_event.h"

namespace shardline {

Mover::Mover(Kernels& kernels, const SwapFile& disk, std::unique_ptr<Stream> stream,
             const std::vector<Buffer>& chunks)
    : kernels_(kernels), disk_(&disk), stream_(std::move(stream)) {
  chunks_.reserve(chunks.size());
  for (const Buffer& memory : chunks) chunks_.push_back({memory, nullptr});
}

std::vector<Mover::Batch> Mover::Pack(std::span<const Move> moves) {
  std::vector<Batch> batches;
  Buffer room;
  for (const auto& [stored, device] : moves) {
    for (int64_t at = 0; stored.tier == Tier::DISK && at < stored.bytes;) {
      const int64_t left = stored.bytes - at;
      const int64_t block = stored.region->block_bytes;
      const int64_t bytes = left <= room.size() ? left : room.size() / block * block;
      if (bytes == 0) {
        batches.push_back({&chunks_[next_++ % chunks_.size()], {}, {}});
        room = batches.back().chunk->memory;
        continue;
      }
      const int64_t pages = RoundUp(bytes, kPageBytes);
      batches.back().transfers.push_back(
          {stored.region, stored.begin + at, bytes, room.Slice(0, pages)});
      batches.back().device.push_back(device + at);
      room = room.Slice(pages, room.size() - pages);
      at += bytes;
    }
  }
  return batches;
}

void Mover::Load(Stream& stream, std::span<const Move> moves) {
  for (const auto& [stored, device] : moves) {
    if (stored.tier != Tier::DISK) kernels_.Copy(stream, stored.data, device, stored.bytes);
  }
  const std::vector<Batch> batches = Pack(moves);
  std::vector<EventPtr> reads;
  for (size_t i = 0; i < batches.size(); ++i) {
    // As far ahead as there are chunks, since waiting for a read may block this thread.
    while (reads.size() < std::min(batches.size(), i + chunks_.size())) {
      const Batch& ahead = batches[reads.size()];
      After(ahead.chunk->free);
      stream_->Enqueue([this, transfers = ahead.transfers] { return disk_->Read(transfers); });
      reads.push_back(stream_->Record());
    }
    const Batch& batch = batches[i];
    stream.Wait(reads[i]);
    for (size_t j = 0; j < batch.transfers.size(); ++j) {
      const SwapFile::Transfer& transfer = batch.transfers[j];
      kernels_.Copy(stream, transfer.memory.data(), batch.device[j], transfer.bytes);
    }
    batch.chunk->free = stream.Record();
  }
}

void Mover::Save(Stream& stream, std::span<const Move> moves) {
  for (const auto& [stored, device] : moves) {
    if (stored.tier != Tier::DISK) kernels_.Copy(stream, device, stored.data, stored.bytes);
  }
  for (Batch& batch : Pack(moves)) {
    if (batch.chunk->free != nullptr) stream.Wait(batch.chunk->free);
    for (size_t j = 0; j < batch.transfers.size(); ++j) {
      const SwapFile::Transfer& transfer = batch.transfers[j];
      kernels_.Copy(stream, batch.device[j], transfer.memory.data(), transfer.bytes);
    }
    const EventPtr copied = stream.Record();
    stream_->Wait(copied);
    stream_->Enqueue(
        [this, transfers = std::move(batch.transfers)] { return disk_->Write(transfers); });
    batch.chunk->free = Both(stream_->Record(), copied);
  }
}

void Mover::After(EventPtr event) {
  if (stream_ != nullptr && event != nullptr) stream_->Wait(std::move(event));
}

void Mover::Finish(Stream& stream) {
  if (stream_ != nullptr) stream.WaitFor(*stream_);
}

void Mover::Synchronize() {
  if (stream_ != nullptr) stream_->Synchronize().IgnoreError();
}

}  // namespace shardline
