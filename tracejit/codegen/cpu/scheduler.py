"""The native side of the thread pool: `launch` deals out a kernel's tasks, and `worker` helps with them.

Each thread has a counter of tasks left in its share. It takes from its own first, which keeps data in the
cache that wrote it, and then from the others'. A launch ends when its tasks are done, not when every thread
has arrived, so a sleeping or missing worker costs speed and never progress. A caller that finds the pool
busy runs alone. `runtime/pool.py` lays out the state.

A job is also the `watch` of its tasks: each thread calls its `should_stop` before a task, and within a long one. The
caller has a job of its own, whose function looks for signals. The workers share a copy, which is stopped by the caller.
"""

from __future__ import annotations

from dataclasses import dataclass
from string import Template

from tracejit.codegen.cpu.machine import object_code
from tracejit.codegen.cpu.walker import WALKER
from tracejit.codegen.keys import describe
from tracejit.ir.executable import Code, Fetch, compile_now
from tracejit.ir.target import CpuTarget

_TEXT = Template("""
; Fields that different threads write lie 128 bytes apart.
%Share = type { i64, i64, i64, ptr, ptr, i64, [10 x i64] } ; left, end, asleep, lock, pool, thread
; should_stop, kernel, arguments, scratch, scratch per thread, work of a task, whether it is stopped, fork
%Job = type { ptr, ptr, ptr, ptr, i64, i64, i64, ptr }
%Line = type [16 x i64]
%Pool = type { %Line, %Line, %Line, %Line, [0 x %Share] }  ; signals, job, tasks done, busy, shares
; The signals are the epoch, when to rest, the caller's core, and the main thread's identifier.

declare void @$pause_declaration
declare i32 @sched_yield()
declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)

; numba's calling convention puts slots for a result and an exception first.
define internal void @run_task(ptr %job, i64 %task, i64 %thread) nounwind {
  %unused = alloca [2 x ptr]
  %fields = load %Job, ptr %job
  %should_stop = extractvalue %Job %fields, 0
  %kernel = extractvalue %Job %fields, 1
  %arguments = extractvalue %Job %fields, 2
  %all_scratch = extractvalue %Job %fields, 3
  %per_thread = extractvalue %Job %fields, 4
  %work = extractvalue %Job %fields, 5
  %stopped = call i1 %should_stop(ptr %job, i64 %work)
  br i1 %stopped, label %exit, label %run
run:
  %offset = mul i64 %per_thread, %thread
  %scratch = getelementptr i8, ptr %all_scratch, i64 %offset
  %exception = getelementptr ptr, ptr %unused, i64 1
  call i32 %kernel(ptr %unused, ptr %exception, ptr %arguments, i64 %task, ptr %scratch, ptr %job)
  br label %exit
exit:
  ret void
}

define internal i1 @is_stopped(ptr %job, i64 %work) nounwind {
  %field = getelementptr %Job, ptr %job, i64 0, i32 6
  %word = load atomic i64, ptr %field monotonic, align 8
  %stopped = icmp ne i64 %word, 0
  ret i1 %stopped
}

; Spinning gives way to yielding, in case the thread being waited for needs this core.
define internal void @relax(i64 %waited) nounwind {
  %long = icmp ugt i64 %waited, $spins
  br i1 %long, label %yield, label %spin
spin:
  call void @$pause
  ret void
yield:
  call i32 @sched_yield()
  ret void
}

define internal void @take_tasks(ptr %pool, ptr %job, i64 %thread) nounwind {
entry:
  %done = getelementptr %Pool, ptr %pool, i64 0, i32 2
  br label %look
look:
  %visited = phi i64 [0, %entry], [%visited, %claim], [%visited, %work], [%more, %move_on]
  %iteration = add i64 %thread, %visited
  %owner = urem i64 %iteration, $threads
  %share = getelementptr %Pool, ptr %pool, i64 0, i32 4, i64 %owner
  %left = load atomic i64, ptr %share monotonic, align 8
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %claim, label %move_on
claim:
  %fewer = sub i64 %left, 1
  %swap = cmpxchg ptr %share, i64 %left, i64 %fewer acquire monotonic
  %won = extractvalue { i64, i1 } %swap, 1
  br i1 %won, label %work, label %look
work: ; The job is read only now: holding a task, we know that it cannot be replaced.
  %end_field = getelementptr %Share, ptr %share, i64 0, i32 1
  %end = load i64, ptr %end_field
  %task = sub i64 %end, %left
  call void @run_task(ptr %job, i64 %task, i64 %thread)
  atomicrmw add ptr %done, i64 1 release
  br label %look
move_on:
  %more = add i64 %visited, 1
  %all = icmp eq i64 %more, $threads
  br i1 %all, label %exit, label %look
exit:
  ret void
}

define void @worker(ptr %share) nounwind {
entry:
  %asleep = getelementptr %Share, ptr %share, i64 0, i32 2
  %fields = load %Share, ptr %share
  %lock = extractvalue %Share %fields, 3
  %pool = extractvalue %Share %fields, 4
  %thread = extractvalue %Share %fields, 5
  %job = getelementptr %Pool, ptr %pool, i64 0, i32 1
  br label %watch
watch:
  %seen = phi i64 [0, %entry], [%epoch, %work], [%seen, %idle], [%seen, %sleep]
  %waited = phi i64 [0, %entry], [0, %work], [%longer, %idle], [0, %sleep]
  %epoch = load atomic i64, ptr %pool acquire, align 8
  %same = icmp eq i64 %epoch, %seen
  br i1 %same, label %idle, label %work
work:
  call void @avoid_caller(ptr %pool)
  call void @take_tasks(ptr %pool, ptr %job, i64 %thread)
  br label %watch
idle:
  call void @relax(i64 %waited)
  %longer = add i64 %waited, 1
  %tired = icmp ugt i64 %longer, $patience
  %resting_field = getelementptr i64, ptr %pool, i64 1 ; one more than the epoch after which to sleep at once
  %resting = load atomic i64, ptr %resting_field monotonic, align 8
  %coming = add i64 %seen, 1
  %dismissed = icmp eq i64 %resting, %coming
  %stop = or i1 %tired, %dismissed
  br i1 %stop, label %sleep, label %watch
sleep: ; A wake-up that comes too early only loses this thread's help with one launch.
  store atomic i64 1, ptr %asleep seq_cst, align 8
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %watch
}

define internal void @run_together(ptr %pool, ptr %own_job, i64 %tasks) nounwind {
entry:
  %job = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %done = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %fields = load %Job, ptr %own_job
  %shared = insertvalue %Job %fields, ptr @is_stopped, 0
  store %Job %shared, ptr %job
  store atomic i64 0, ptr %done monotonic, align 8
  br label %deal
deal:
  %thread = phi i64 [0, %entry], [%next, %deal]
  %start = phi i64 [0, %entry], [%end, %deal]
  %next = add i64 %thread, 1
  %scaled = mul i64 %next, %tasks
  %rounded = add i64 %scaled, $last_thread
  %end = udiv i64 %rounded, $threads
  %count = sub i64 %end, %start
  %share = getelementptr %Pool, ptr %pool, i64 0, i32 4, i64 %thread
  %end_field = getelementptr %Share, ptr %share, i64 0, i32 1
  store i64 %end, ptr %end_field
  store atomic i64 %count, ptr %share release, align 8
  %dealt = icmp eq i64 %next, $threads
  br i1 %dealt, label %announce, label %deal
announce:
  call void @note_core(ptr %pool)
  atomicrmw add ptr %pool, i64 1 seq_cst
  br label %check
check:
  %other = phi i64 [1, %announce], [%following, %checked]
  %asleep = getelementptr %Pool, ptr %pool, i64 0, i32 4, i64 %other, i32 2
  %sleeping = load atomic i64, ptr %asleep seq_cst, align 8
  %awake = icmp eq i64 %sleeping, 0
  br i1 %awake, label %checked, label %wake
wake:
  store atomic i64 0, ptr %asleep seq_cst, align 8
  %lock_field = getelementptr %Pool, ptr %pool, i64 0, i32 4, i64 %other, i32 3
  %lock = load ptr, ptr %lock_field
  call void @PyThread_release_lock(ptr %lock)
  br label %checked
checked:
  %following = add i64 %other, 1
  %everyone = icmp uge i64 %following, $threads
  br i1 %everyone, label %help, label %check
help:
  call void @take_tasks(ptr %pool, ptr %own_job, i64 0)
  br label %wait
wait:
  %waited = phi i64 [0, %help], [%longer, %idle], [%longer, %stop]
  %finished = load atomic i64, ptr %done acquire, align 8
  %all = icmp eq i64 %finished, %tasks
  br i1 %all, label %exit, label %idle
idle:
  call void @relax(i64 %waited)
  %longer = add i64 %waited, 1
  %stopped = call i1 @should_stop(ptr %own_job, i64 $waiting_work)
  br i1 %stopped, label %stop, label %wait
stop:
  %stopped_field = getelementptr %Job, ptr %job, i64 0, i32 6
  store atomic i64 1, ptr %stopped_field monotonic, align 8
  br label %wait
exit:
  ret void
}

define internal void @launch(ptr %pool, ptr %job, i64 %tasks) nounwind {
entry:
  %several = icmp sgt i64 %tasks, 1
  %worthwhile = and i1 %several, $has_workers
  br i1 %worthwhile, label %reserve, label %alone
reserve:
  %busy = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %swap = cmpxchg ptr %busy, i64 0, i64 1 acquire monotonic
  %ours = extractvalue { i64, i1 } %swap, 1
  br i1 %ours, label %together, label %alone
together:
  call void @run_together(ptr %pool, ptr %job, i64 %tasks)
  store atomic i64 0, ptr %busy release, align 8
  ret void
alone:
  %task = phi i64 [0, %entry], [0, %reserve], [%next, %alone]
  call void @run_task(ptr %job, i64 %task, i64 0)
  %next = add i64 %task, 1
  %again = icmp slt i64 %next, %tasks
  br i1 %again, label %alone, label %exit
exit:
  ret void
}
""")

# Linux may wake a worker on its caller's core, and leave the two there for seconds while another core idles. Such a
# worker bars itself from that core for a moment, which moves it, unless there are too few cores to go round.
_PLACEMENT_ON_LINUX = Template("""
declare i32 @sched_getcpu()
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @sched_setaffinity(i32, i64, ptr)
declare i1024 @llvm.ctpop.i1024(i1024)

define internal void @note_core(ptr %pool) nounwind {
  %field = getelementptr i64, ptr %pool, i64 2
  %core = call i32 @sched_getcpu()
  store atomic i32 %core, ptr %field monotonic, align 8
  ret void
}

define internal void @avoid_caller(ptr %pool) nounwind {
entry:
  %allowed = alloca i1024
  %others = alloca i1024
  %field = getelementptr i64, ptr %pool, i64 2
  %callers = load atomic i32, ptr %field monotonic, align 8
  %core = call i32 @sched_getcpu()
  %same = icmp eq i32 %core, %callers
  %known = icmp ult i32 %core, 1024
  %crowded = and i1 %same, %known
  br i1 %crowded, label %ask, label %exit
ask:
  store i1024 0, ptr %allowed
  call i32 @sched_getaffinity(i32 0, i64 128, ptr %allowed)
  %cores = load i1024, ptr %allowed
  %count = call i1024 @llvm.ctpop.i1024(i1024 %cores)
  %enough = icmp uge i1024 %count, $threads
  br i1 %enough, label %move, label %exit
move:
  %place = zext i32 %core to i1024
  %bit = shl i1024 1, %place
  %rest = xor i1024 %cores, %bit
  store i1024 %rest, ptr %others
  call i32 @sched_setaffinity(i32 0, i64 128, ptr %others)
  call i32 @sched_setaffinity(i32 0, i64 128, ptr %allowed)
  br label %exit
exit:
  ret void
}
""")
_NO_PLACEMENT = Template("""
define internal void @note_core(ptr %pool) nounwind { ret void }
define internal void @avoid_caller(ptr %pool) nounwind { ret void }
""")


@dataclass(frozen=True)
class Scheduler:
    target: CpuTarget

    @property
    def _text(self) -> str:
        x86, threads = self.target.is_x86, self.target.threads
        placement = _PLACEMENT_ON_LINUX if "linux" in self.target.triple else _NO_PLACEMENT
        scheduler = _TEXT.substitute(
            pause_declaration="llvm.x86.sse2.pause()" if x86 else "llvm.aarch64.hint(i32)",
            pause="llvm.x86.sse2.pause()" if x86 else "llvm.aarch64.hint(i32 1)",
            spins=2000,
            waiting_work=1 << 16,  # of one spin, or of a yield that may give the core away for milliseconds
            patience=3000,  # some hundreds of microseconds, which spans the Python between two calls
            threads=threads,
            last_thread=threads - 1,
            has_workers=int(threads > 1),
        )
        return placement.substitute(threads=threads) + scheduler + WALKER

    @property
    def description(self) -> str:
        return describe(self._text, self.target)

    def compile(self, fetch: Fetch = compile_now) -> Code:
        return Code(object_code(self._text, self.target), "run", 0, 0)
