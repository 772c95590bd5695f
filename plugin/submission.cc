#include "plugin/submission.h"

#include <algorithm>
#include <string>

#include "xla_ffi/runtime/executor.h"

namespace keel {
namespace {

std::span<pjrt::Device* const> devices_of(const pjrt::LoadedExecutable_Execute& args) {
  const Loaded& loaded = *args.executable->loaded;
  if (args.executable->deleted) throw Error(Code::kFailedPrecondition, "The executable has been deleted.");
  if (args.num_devices != loaded.placement.size() || args.num_args != loaded.program->arguments.size()) {
    throw Error(Code::kInvalidArgument, loaded.name + " takes " + std::to_string(loaded.program->arguments.size()) +
                                            " arguments on each of " + std::to_string(loaded.placement.size()) +
                                            " devices, but got " + std::to_string(args.num_args) + " on " +
                                            std::to_string(args.num_devices) + ".");
  }
  if (args.execute_device) return {&args.execute_device->memories[0]->device, 1};
  return loaded.placement;
}

// Keel could copy the array first, but a program that relied on that would fail on the CPU that it stands in for.
void refuse_reused_donors(const Loaded& loaded, std::span<pjrt::Buffer* const> arguments,
                          const pjrt::ExecuteOptions* options) {
  std::vector<pjrt::Buffer*> sorted;
  for (const Port& result : loaded.program->results) {
    if (result.donor < 0 || (options && std::ranges::count(options->non_donatable_input_indices, result.donor)))
      continue;
    if (sorted.empty()) std::ranges::sort(sorted = {arguments.begin(), arguments.end()});
    if (std::ranges::equal_range(sorted, arguments[result.donor]).size() > 1) {
      throw Error(Code::kInvalidArgument,
                  "Argument " + std::to_string(result.donor) + " of " + loaded.name +
                      " is donated, but the same array is another argument too. Pass a copy there.");
    }
  }
}

bool may_overwrite(const std::shared_ptr<Storage>& storage) {
  if (storage.use_count() != 1 || !storage->block.data()) return false;
  // Taking a reference orders us behind whoever dropped the last other one, which reading the count does not.
  return std::shared_ptr(storage) != nullptr;
}

}  // namespace

Submission::Submission(const pjrt::LoadedExecutable_Execute& args)
    : loaded_(args.executable->loaded),
      program_(*loaded_->program),
      devices_(devices_of(args)),
      stamp_(loaded_->roster ? loaded_->roster->next_stamp() : 0),
      watch_(program_) {
  storages_.reserve(devices_.size() * (program_.arguments.size() + program_.results.size()));
  for (size_t device = 0; device < devices_.size(); ++device) {
    if (devices_[device]->kind == "cpu")
      refuse_reused_donors(*loaded_, {args.argument_lists[device], args.num_args}, args.options);
    for (size_t index = 0; index < args.num_args; ++index) {
      pjrt::Buffer& buffer = *args.argument_lists[device][index];
      if (const size_t bytes = program_.arguments[index].bytes; bytes && buffer.port.bytes != bytes) {
        throw Error(Code::kInvalidArgument, "Argument " + std::to_string(index) + " of " + loaded_->name + " has " +
                                                std::to_string(buffer.port.bytes) + " bytes, but must have " +
                                                std::to_string(bytes) + ".");
      }
      if (buffer.layout != loaded_->argument_layouts[index]) {
        throw Error(Code::kInvalidArgument, "Argument " + std::to_string(index) + " of " + loaded_->name +
                                                " has another layout than the one that it was compiled for.");
      }
      storages_.push_back(buffer.share());
    }
    for (size_t index = 0; index < program_.results.size(); ++index) storages_.push_back(std::make_shared<Storage>());
  }
}

std::span<std::shared_ptr<Storage>> Submission::ports_of(size_t device) {
  const size_t count = program_.arguments.size() + program_.results.size();
  return std::span(storages_).subspan(device * count, count);
}

bool Submission::takes_donations() const {
  return std::ranges::any_of(program_.results, [](const Port& port) { return port.donor >= 0; });
}

bool Submission::can_start() const {
  return std::ranges::all_of(storages_, &Storage::is_known) && std::ranges::all_of(predecessors_, &Outcome::is_known);
}

bool Submission::would_start() {
  for (const auto& storage : storages_) {
    if (storage->is_known()) storage->check();
  }
  // The allocator keeps these for the launch, and fresh pages cost nothing until they are touched.
  std::vector<Block> blocks;
  try {
    for (size_t device = 0; device < devices_.size(); ++device) {
      Allocator& allocator = *devices_[device]->allocator;
      if (program_.arena_bytes) blocks.push_back(allocator.allocate(program_.arena_bytes));
      for (const Port& result : program_.results) {
        const Storage* donor = result.donor < 0 ? nullptr : ports_of(device)[result.donor].get();
        if (!donor || donor->returned) blocks.push_back(allocator.allocate(result.bytes));
      }
    }
    return true;
  } catch (const Error&) {
    return false;
  }
}

void Submission::await_predecessors() {
  for (const auto& earlier : predecessors_) earlier->wait();
  for (size_t device = 0; device < devices_.size(); ++device) {
    for (const auto& argument : ports_of(device).first(program_.arguments.size())) argument->check();
  }
}

bool Submission::donors_are_shared() const {
  return std::ranges::any_of(
      program_.results, [&](const Port& port) { return port.donor >= 0 && storages_[port.donor].use_count() > 2; });
}

template <typename Visit>
void Submission::for_each_donor(const pjrt::LoadedExecutable_Execute& args, const Visit& visit) {
  for (const Port& result : program_.results) {
    if (result.donor < 0) continue;
    if (args.options && std::ranges::count(args.options->non_donatable_input_indices, result.donor)) continue;
    for (size_t device = 0; device < devices_.size(); ++device) {
      visit(*args.argument_lists[device][result.donor], ports_of(device)[result.donor]);
    }
  }
}

void Submission::hand_out(const pjrt::LoadedExecutable_Execute& args, const std::shared_ptr<Outcome>& outcome) {
  for (size_t device = 0; device < devices_.size(); ++device) {
    const auto results = ports_of(device).subspan(program_.arguments.size());
    for (size_t index = 0; index < results.size(); ++index) {
      results[index]->written = outcome;
      pjrt::Memory* memory = devices_[device]->memories[loaded_->result_kinds[index]];
      args.output_lists[device][index] =
          pjrt::create<pjrt::Buffer>(program_.results[index], memory, loaded_->result_layouts[index], results[index]);
    }
    if (args.device_complete_events) args.device_complete_events[device] = make_event(outcome);
  }
}

void Submission::run() {
  const size_t argument_count = program_.arguments.size(), port_count = argument_count + program_.results.size();
  std::vector<void*> addresses;
  std::vector<Binding> bindings;
  const Roster* roster = loaded_->roster ? &*loaded_->roster : nullptr;
  addresses.reserve(storages_.size());
  std::vector<PackedCopies*> copies(program_.packs_arguments ? devices_.size() * argument_count : 0);
  for (size_t device = 0; device < devices_.size(); ++device) {
    const auto ports = ports_of(device);
    Allocator& allocator = *devices_[device]->allocator;
    for (const auto& argument : ports.first(argument_count)) addresses.push_back(argument->data);
    for (size_t index = 0; index < program_.results.size(); ++index) {
      const Port& port = program_.results[index];
      Storage& result = *ports[argument_count + index];
      if (port.donor >= 0 && may_overwrite(ports[port.donor])) {
        result.data = ports[port.donor]->data;
      } else {
        result.block = allocate_for(program_, allocator, port.bytes);
        result.data = result.block.data();
      }
      addresses.push_back(result.data);
    }
    bindings.push_back(
        {std::span(addresses).last(port_count), &allocator, devices_[device]->ordinal, 0, roster, stamp_});
    if (copies.empty()) continue;
    const std::span own = std::span(copies).subspan(device * argument_count, argument_count);
    std::ranges::transform(ports.first(argument_count), own.begin(),
                           [](const auto& argument) { return argument->returned ? nullptr : &argument->copies; });
    for (const Port& result : program_.results) {
      if (result.donor >= 0) own[result.donor] = nullptr;
    }
    bindings.back().copies = own;
  }

  const Clock::time_point start = Clock::now();
  try {
    has_started_ = true;
    execute(program_, bindings, watch_.start());
  } catch (const NotStarted&) {
    has_started_ = false;
    throw;
  }
  loaded_->seconds.store(std::chrono::duration<double>(Clock::now() - start).count(), std::memory_order_relaxed);

  for (size_t device = 0; device < devices_.size(); ++device) {
    const auto ports = ports_of(device);
    for (size_t index = 0; index < program_.results.size(); ++index) {
      Block& block = ports[argument_count + index]->block;
      if (!block.data()) block = std::move(ports[program_.results[index].donor]->block);
    }
  }
}

void Submission::run_now(const pjrt::LoadedExecutable_Execute& args) {
  // A call that fails before its first task leaves the caller's arrays as they were.
  await_predecessors();
  for_each_donor(args, [](pjrt::Buffer& buffer, const auto&) { buffer.exchange(nullptr); });
  try {
    run();
  } catch (const std::exception&) {
    if (!has_started_)
      for_each_donor(args, [](pjrt::Buffer& buffer, const auto& storage) { buffer.exchange(storage); });
    throw;
  }
  hand_out(args, nullptr);
}

std::shared_ptr<Outcome> Submission::promise(const pjrt::LoadedExecutable_Execute& args) {
  const auto outcome = std::make_shared<Outcome>();
  for_each_donor(args, [&](pjrt::Buffer& buffer, auto& storage) {
    buffer.exchange(nullptr, refunds_.emplace_back(std::make_shared<Refund>(), &storage).first);
  });
  hand_out(args, outcome);
  return outcome;
}

std::optional<Error> Submission::run_later() {
  std::optional<Error> failure;
  try {
    await_predecessors();
    run();
  } catch (const std::exception&) {
    failure = current_error();
    for (const auto& [refund, storage] : refunds_) {
      if (has_started_) break;
      refund->storage = *storage;
      refund->is_due = true;
    }
    for (size_t device = 0; device < devices_.size(); ++device) {
      for (const auto& result : ports_of(device).subspan(program_.arguments.size())) result->block = Block();
    }
  }
  refunds_.clear();
  storages_.clear();
  return failure;
}

}  // namespace keel
