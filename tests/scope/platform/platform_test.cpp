// These tests use no tensors, so that `./dev aarch64` can run them in an emulator.

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <fstream>
#include <set>

#include "blockgraph/scope/error.h"
#include "blockgraph/scope/platform/binaries.h"
#include "blockgraph/scope/platform/classes.h"
#include "blockgraph/scope/platform/files.h"
#include "blockgraph/scope/platform/heap.h"
#include "blockgraph/scope/platform/process.h"
#include "blockgraph/scope/platform/stack_walk.h"
#include "blockgraph/scope/platform/throw_site.h"
#include "support/scratch.h"

namespace platform_test {

using namespace blockgraph::detail;
using namespace std::chrono_literals;
namespace fs = std::filesystem;

/// A chain of nested calls, each of which notes where it will return to.
class Descent {
 public:
  /// Makes a call for each bit of `path` below its highest, from one of two places according to
  /// that bit. The innermost call runs `bottom`.
  [[gnu::noinline]] void run(unsigned path, c10::function_ref<void()> bottom) {
    calls.push_back(std::bit_cast<uintptr_t>(__builtin_return_address(0)) - 1);
    // The work after each call keeps the compiler from merging the calls or making them jumps.
    if (path == 1) {
      bottom();
      work_ = 1;
    } else if (path % 2 == 0) {
      run(path / 2, bottom);
      work_ = 2;
    } else {
      run(path / 2, bottom);
      work_ = 3;
    }
  }

  bool begins(const CallStack& stack) const {
    return std::ranges::mismatch(calls, stack).in1 == calls.end();
  }

  CallStack calls;

 private:
  volatile int work_ = 0;
};

// All eight paths are equally deep, and the second round may be answered from the first.
TEST(StackWalk, ListsTheCallsBelowTheEntryAndTellsStacksOfOneDepthApart) {
  const void* entry = __builtin_frame_address(0);
  std::set<CallStack> stacks;
  for (unsigned i = 0; i < 16; ++i) {
    Descent descent;
    CallStack stack;
    descent.run(8 + i % 8, [&] { stack = capture_stack(entry); });
    EXPECT_EQ(descent.calls.size(), 4U);
    EXPECT_TRUE(descent.begins(stack)) << i;
    stacks.insert(stack);
  }
  EXPECT_EQ(stacks.size(), 8U);
}

TEST(ThrowSites, HoldTheStackAndTheRunningObjectAndLetTheExceptionGoOn) {
  const auto descent = std::make_unique<Descent>();
  ThrowSite site;
  const auto body = [&] { descent->run(0b1101, [] { throw std::range_error("thrown"); }); };
  EXPECT_THROW(watch_throws(__builtin_frame_address(0), site, body), std::range_error);
  EXPECT_FALSE(std::ranges::search(site.stack, descent->calls).empty());
  EXPECT_TRUE(std::ranges::binary_search(site.words, std::bit_cast<uintptr_t>(descent.get())));
}

constexpr uintptr_t kLeftBehind = 0x1EF7'1EF7'1EF7, kHeld = 0x4E1D'4E1D'4E1D;

[[gnu::noinline]] void leave_words_behind() {
  std::array<volatile uintptr_t, 1024> words;
  for (volatile uintptr_t& word : words) word = kLeftBehind;
}

TEST(ThrowSites, HoldRegistersButLittleOfWhatFinishedCallsLeftBehind) {
  ThrowSite site;
  const auto body = [] {
    // With optimisation, `held` lies in a register alone.
    uintptr_t held = kHeld;
    asm volatile("" : "+r"(held));
    Descent().run(1, [&] {
      leave_words_behind();
      throw 1;
    });
    asm volatile("" : : "r"(held));
  };
  EXPECT_THROW(watch_throws(__builtin_frame_address(0), site, body), int);
  EXPECT_GE(std::ranges::count(site.words, kHeld), 1);
  EXPECT_LT(std::ranges::count(site.words, kLeftBehind), 8);
}

TEST(ThrowSites, StayEmptyIfTheBodyCatchesWhatItThrows) {
  ThrowSite site;
  watch_throws(__builtin_frame_address(0), site,
               [] { EXPECT_THROW(throw std::range_error("caught"), std::range_error); });
  EXPECT_TRUE(site.stack.empty());
  EXPECT_TRUE(site.words.empty());
}

struct Left {
  virtual ~Left() = default;
};
struct Right {
  virtual ~Right() = default;
};
struct Both : Left, virtual Right {
  int member = 0;
};
struct Derived : Both {};

TEST(Classes, ListTheirDirectBases) {
  EXPECT_TRUE(bases_of(typeid(Left)).empty());
  EXPECT_EQ(bases_of(typeid(Derived)), std::vector{&typeid(Both)});
  EXPECT_EQ(bases_of(typeid(Both)), (std::vector{&typeid(Left), &typeid(Right)}));
}

TEST(Classes, AreCastWithoutTheirStaticType) {
  Derived object;
  EXPECT_EQ(cast_to(typeid(Right), typeid(Derived), &object), static_cast<Right*>(&object));
  EXPECT_EQ(cast_to(typeid(std::exception), typeid(Derived), &object), nullptr);
}

TEST(Binaries, NameTheLibraryAndTheFunctionAtAnAddress) {
  // The address of a library's function may be that of a stub in the program. A return address is
  // not, so this one is taken inside a call from the C++ library.
  struct Buffer : std::streambuf {
    int sync() override {
      caller = std::bit_cast<uintptr_t>(__builtin_return_address(0));
      return 0;
    }
    uintptr_t caller = 0;
  } buffer;
  std::ostream(&buffer).flush();
  EXPECT_TRUE(is_language_runtime(binary_at(buffer.caller))) << binary_at(buffer.caller);
  EXPECT_EQ(exported_name_at(buffer.caller), "_ZNSo5flushEv");
  EXPECT_FALSE(is_language_runtime("libc10.so"));

  const auto own = std::bit_cast<uintptr_t>(&typeid(Buffer));
  EXPECT_EQ(binary_at(own), "");
  EXPECT_TRUE(is_static(own));
  EXPECT_FALSE(is_static(std::bit_cast<uintptr_t>(std::make_unique<int>().get())));
}

// A sandbox or an emulator may lack the system call, and then the process has to know that.
TEST(Heap, IsReadThroughTheKernelUnlessTheProcessIsBlind) {
  const std::vector<Word> words{1, 2, 3};
  std::vector<Word> copy(3);
  if (read_through_kernel(std::bit_cast<Word>(words.data()), copy)) {
    EXPECT_EQ(copy, words);
  } else {
    EXPECT_TRUE(heap_blindness().has_value());
  }
  if (const auto cause = heap_blindness()) std::cout << "The heap is not read: " << *cause << ".\n";

  void* forbidden = mmap(nullptr, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  EXPECT_FALSE(read_through_kernel(std::bit_cast<Word>(forbidden), copy));
  EXPECT_FALSE(read_through_kernel(0, copy));
  munmap(forbidden, 1);
}

std::string refusal_of(c10::function_ref<void()> action) {
  try {
    action();
  } catch (const blockgraph::Error& error) {
    return error.msg();
  }
  return "nothing was thrown";
}

TEST(Files, ReadWhatWasAppendedAndRefuseTheRest) {
  const support::Scratch folder;
  const fs::path path = folder / "file";
  {
    File file("save", path, File::Mode::kCreate);
    file.append("one ");
    file.append("two");
    file.sync();
  }
  File file("load", path, File::Mode::kRead);
  EXPECT_EQ(file.size(), 7);
  file.close_between_reads();
  EXPECT_EQ(file.read(4, 3), "two");

  const std::string load = "load: " + path.string() + ": ";
  EXPECT_EQ(refusal_of([&] { file.read(4, 4); }),
            load + "the file was truncated after it was opened.");
  EXPECT_EQ(refusal_of([&] { const File again("load", path, File::Mode::kCreate); }),
            load + "cannot create: File exists.");
  EXPECT_EQ(refusal_of([&] { const File other("load", folder.path(), File::Mode::kRead); }),
            "load: " + folder.path().string() + ": this is not a regular file.");
  std::ofstream(folder / "other") << "one ten";
  fs::rename(folder / "other", path);
  EXPECT_EQ(refusal_of([&] { file.read(4, 3); }),
            load + "the file was replaced while it was being read.");
}

TEST(Files, AFolderLockExcludesOthersAndLeavesNothingBehind) {
  using Mode = FolderLock::Mode;
  const support::Scratch folder;
  for (const Mode mode : {Mode::kShared, Mode::kExclusive}) {
    const FolderLock lock(folder.path(), mode);
    EXPECT_TRUE(lock.held());
    EXPECT_FALSE(FolderLock(folder.path(), Mode::kExclusiveIfFree).held());
  }
  EXPECT_TRUE(FolderLock(folder.path(), Mode::kExclusiveIfFree).held());
  {
    const ScratchFolder inner(folder / "inner");
    std::ofstream(inner.path() / "file") << "text";
    EXPECT_FALSE(fs::is_empty(folder.path()));
  }
  EXPECT_TRUE(fs::is_empty(folder.path()));
}

TEST(Programs, GetTheirInputAndGiveBothOutputs) {
  const std::string input(1 << 20, 'x');  // This is more than a pipe holds.
  const ProgramResult copied = run_program({"cat"}, input, 60s);
  EXPECT_TRUE(copied.succeeded);
  EXPECT_TRUE(copied.output == input);

  const ProgramResult failed = run_program({"sh", "-c", "echo why >&2; exit 3"}, "", 60s);
  EXPECT_FALSE(failed.succeeded || failed.timed_out);
  EXPECT_EQ(failed.errors, "why\n");
}

TEST(Programs, AreKilledAtTheirLimit) {
  const ProgramResult result = run_program({"sleep", "60"}, "", 50ms);
  EXPECT_TRUE(result.timed_out);
  EXPECT_FALSE(result.succeeded);
}

TEST(Programs, AWriteToAClosedPipeFailsWithoutEndingThisOne) {
  survive_closed_sockets();
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  close(ends[0]);
  EXPECT_EQ(write(ends[1], "x", 1), -1);
  EXPECT_EQ(errno, EPIPE);
  close(ends[1]);
}

}  // namespace platform_test
