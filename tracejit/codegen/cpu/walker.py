"""The native code that runs a program: it walks a table of launches and loops, without the GIL.

`runtime/tables.py` writes the tables, and says how they are laid out. `launch` comes from the scheduler.
"""

from __future__ import annotations

import time
from string import Template

from tracejit.ir.plan import UNBROKEN_SECONDS

_TEXT = Template("""
; job, pool, work until a look at the clock, when signals are due, the interpreter's state
%Walk = type { %Job, ptr, i64, i64, ptr }

declare i32 @clock_gettime(i32, ptr)
declare i32 @PyErr_CheckSignals()
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare i64 @PyThread_get_thread_ident()
declare ptr @PyBool_FromLong(i64)

; Whether a signal's handler has raised, now or earlier. It notes that `work` is about to be done.
define internal i1 @should_stop(ptr %walk, i64 %work) nounwind {
entry:
  %fuel_field = getelementptr %Walk, ptr %walk, i64 0, i32 2
  %fuel = load i64, ptr %fuel_field
  %fuel_left = sub i64 %fuel, %work
  store i64 %fuel_left, ptr %fuel_field
  %stopped = call i1 @is_stopped(ptr %walk, i64 0)
  %has_fuel = icmp sge i64 %fuel_left, 0
  %is_known = or i1 %stopped, %has_fuel
  br i1 %is_known, label %known, label %pause
known:
  ret i1 %stopped
pause:
  %raised = call i1 @is_interrupted(ptr %walk)
  ret i1 %raised
}

; Runs the handlers of signals if it is time, and stops the job if one raises. The first reading of the clock only sets
; the time. Handlers run on the main thread alone, so no other takes the GIL.
define internal i1 @is_interrupted(ptr %walk) nounwind {
entry:
  %clock = alloca [2 x i64]
  %fuel_field = getelementptr %Walk, ptr %walk, i64 0, i32 2
  store i64 $fuel, ptr %fuel_field
  call i32 @clock_gettime(i32 $monotonic, ptr %clock)
  %reading = load [2 x i64], ptr %clock
  %seconds = extractvalue [2 x i64] %reading, 0
  %fraction = extractvalue [2 x i64] %reading, 1
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %fraction
  %due_field = getelementptr %Walk, ptr %walk, i64 0, i32 3
  %due = load i64, ptr %due_field
  %is_first = icmp eq i64 %due, 0
  br i1 %is_first, label %start, label %compare
start:
  %first_due = add i64 %now, $unbroken
  store i64 %first_due, ptr %due_field
  ret i1 false
compare:
  %is_due = icmp sge i64 %now, %due
  br i1 %is_due, label %identify, label %go_on
identify:
  %pool_field = getelementptr %Walk, ptr %walk, i64 0, i32 1
  %pool = load ptr, ptr %pool_field
  %main_field = getelementptr i64, ptr %pool, i64 3
  %main = load i64, ptr %main_field
  %thread = call i64 @PyThread_get_thread_ident()
  %is_main = icmp eq i64 %thread, %main
  br i1 %is_main, label %look, label %go_on
go_on:
  ret i1 false
look:
  %next_due = add i64 %now, $period
  store i64 %next_due, ptr %due_field
  %state_field = getelementptr %Walk, ptr %walk, i64 0, i32 4
  %state = load ptr, ptr %state_field
  call void @PyEval_RestoreThread(ptr %state)
  %status = call i32 @PyErr_CheckSignals()
  call ptr @PyEval_SaveThread()
  %raised = icmp ne i32 %status, 0
  %word = zext i1 %raised to i64
  %stopped_field = getelementptr %Job, ptr %walk, i64 0, i32 6
  store i64 %word, ptr %stopped_field
  ret i1 %raised
}

; Runs the tasks of a kernel on the pool, and returns whether they were interrupted. A routine calls it too.
define internal i1 @fork(ptr %walk, ptr %kernel, ptr %arguments, i64 %tasks, i64 %work) nounwind {
  %kernel_field = getelementptr %Job, ptr %walk, i64 0, i32 1
  store ptr %kernel, ptr %kernel_field
  %arguments_field = getelementptr %Job, ptr %walk, i64 0, i32 2
  store ptr %arguments, ptr %arguments_field
  %work_field = getelementptr %Job, ptr %walk, i64 0, i32 5
  store i64 %work, ptr %work_field
  %pool_field = getelementptr %Walk, ptr %walk, i64 0, i32 1
  %pool = load ptr, ptr %pool_field
  call void @launch(ptr %pool, ptr %walk, i64 %tasks)
  %stopped = call i1 @is_stopped(ptr %walk, i64 0)
  ret i1 %stopped
}

; Runs a block up to `count` times, while the byte at `flag` is the block's first. Returns whether it was interrupted.
; Nothing is inlined for us, so a launch of one task makes no call but the kernel's.
define internal i1 @repeat(ptr %walk, ptr %block, ptr %bases, i64 %count, ptr %flag) nounwind {
entry:
  %unused = alloca [2 x ptr]
  %exception = getelementptr ptr, ptr %unused, i64 1
  %header = load [3 x i64], ptr %block
  %expected = extractvalue [3 x i64] %header, 0
  %most = extractvalue [3 x i64] %header, 1
  %moving = extractvalue [3 x i64] %header, 2
  %arguments = alloca i64, i64 %most
  %moves = getelementptr i64, ptr %block, i64 3
  %first = getelementptr [2 x i64], ptr %moves, i64 %moving
  %scratch_field = getelementptr %Walk, ptr %walk, i64 0, i32 0, i32 3
  %scratch = load ptr, ptr %scratch_field
  %stopped_field = getelementptr %Job, ptr %walk, i64 0, i32 6
  %fuel_field = getelementptr %Walk, ptr %walk, i64 0, i32 2
  br label %test
test:
  %iteration = phi i64 [0, %entry], [%next_turn, %move]
  %byte = load i8, ptr %flag
  %is_set = icmp ne i8 %byte, 0
  %found = zext i1 %is_set to i64
  %allowed = icmp eq i64 %found, %expected
  %within = icmp ult i64 %iteration, %count
  %again = and i1 %allowed, %within
  br i1 %again, label %step, label %exit
step:
  %row = phi ptr [%first, %test], [%following, %launched], [%following, %loop]
  %head = load [4 x i64], ptr %row
  %fuel = load i64, ptr %fuel_field
  %work = extractvalue [4 x i64] %head, 3
  %fuel_left = sub i64 %fuel, %work
  store i64 %fuel_left, ptr %fuel_field
  %is_spent = icmp slt i64 %fuel_left, 0
  br i1 %is_spent, label %pause, label %read
pause:
  %stopped = call i1 @is_interrupted(ptr %walk)
  br i1 %stopped, label %interrupted, label %read
read:
  %code = extractvalue [4 x i64] %head, 0
  %tasks = extractvalue [4 x i64] %head, 1
  %given = extractvalue [4 x i64] %head, 2
  %pairs = getelementptr i64, ptr %row, i64 4
  %is_resolved = icmp slt i64 %given, 0
  %listed = select i1 %is_resolved, i64 0, i64 %given
  %following = getelementptr [2 x i64], ptr %pairs, i64 %listed
  %is_last = icmp eq i64 %code, 0
  br i1 %is_last, label %move, label %begin
begin:
  %last_turn = xor i64 %given, -1
  br i1 %is_resolved, label %choose, label %resolve
resolve:
  %number = phi i64 [0, %begin], [%next, %resolve]
  %argument = getelementptr [2 x i64], ptr %pairs, i64 %number
  %pair = load [2 x i64], ptr %argument
  %position = extractvalue [2 x i64] %pair, 0
  %offset = extractvalue [2 x i64] %pair, 1
  %base_field = getelementptr i64, ptr %bases, i64 %position
  %base = load i64, ptr %base_field
  %address = add i64 %base, %offset
  %slot = getelementptr i64, ptr %arguments, i64 %number
  store i64 %address, ptr %slot
  %next = add i64 %number, 1
  %more = icmp slt i64 %next, %given
  br i1 %more, label %resolve, label %choose
choose:
  %addresses = phi ptr [%bases, %begin], [%arguments, %resolve]
  %task = phi i64 [%last_turn, %begin], [0, %resolve]
  %kernel = inttoptr i64 %code to ptr
  %is_loop = icmp eq i64 %code, 1
  br i1 %is_loop, label %loop, label %go
go:
  %one = icmp eq i64 %tasks, 1
  br i1 %one, label %single, label %several
single:
  call i32 %kernel(ptr %unused, ptr %exception, ptr %addresses, i64 %task, ptr %scratch, ptr %walk)
  br label %launched
several:
  call i1 @fork(ptr %walk, ptr %kernel, ptr %addresses, i64 %tasks, i64 %work)
  br label %launched
launched:
  %word = load i64, ptr %stopped_field
  %was_stopped = icmp ne i64 %word, 0
  br i1 %was_stopped, label %interrupted, label %step
loop:
  %leading = load [2 x ptr], ptr %arguments
  %body = extractvalue [2 x ptr] %leading, 0
  %body_flag = extractvalue [2 x ptr] %leading, 1
  %body_bases = getelementptr i64, ptr %arguments, i64 3
  %broken = call i1 @repeat(ptr %walk, ptr %body, ptr %body_bases, i64 %tasks, ptr %body_flag)
  br i1 %broken, label %interrupted, label %step
move:
  %moved = phi i64 [0, %read], [%next_move, %shift]
  %next_turn = add i64 %iteration, 1
  %any_left = icmp slt i64 %moved, %moving
  br i1 %any_left, label %shift, label %test
shift:
  %move_field = getelementptr [2 x i64], ptr %moves, i64 %moved
  %movement = load [2 x i64], ptr %move_field
  %which = extractvalue [2 x i64] %movement, 0
  %bytes = extractvalue [2 x i64] %movement, 1
  %moved_field = getelementptr i64, ptr %bases, i64 %which
  %old = load i64, ptr %moved_field
  %new = add i64 %old, %bytes
  store i64 %new, ptr %moved_field
  %next_move = add i64 %moved, 1
  br label %move
interrupted:
  ret i1 true
exit:
  ret i1 false
}

; A built-in function of Python's, which costs a tenth of a call through ctypes. `self` is an array that holds where
; to find the pool, then the table. The caller keeps `arrays` alive.
define ptr @run(ptr %self, ptr %arrays) {
entry:
  %walk = alloca %Walk
  %words_field = getelementptr i8, ptr %self, i64 $array_data
  %words = load ptr, ptr %words_field
  %pool_field = load ptr, ptr %words
  %pool = load ptr, ptr %pool_field
  %header = load [3 x i64], ptr %words
  %per_thread = extractvalue [3 x i64] %header, 1
  %scratch_offset = extractvalue [3 x i64] %header, 2
  %block = getelementptr i64, ptr %words, i64 3
  %length_field = getelementptr i8, ptr %arrays, i64 $tuple_length
  %length = load i64, ptr %length_field
  %with_absolute = add i64 %length, 1
  %absolute = alloca ptr, i64 %with_absolute
  store ptr null, ptr %absolute
  %bases = getelementptr ptr, ptr %absolute, i64 1
  %items = getelementptr i8, ptr %arrays, i64 $tuple_items
  br label %find
find:
  %position = phi i64 [0, %entry], [%next, %find]
  %item = getelementptr ptr, ptr %items, i64 %position
  %array = load ptr, ptr %item
  %data_field = getelementptr i8, ptr %array, i64 $array_data
  %data = load ptr, ptr %data_field
  %base = getelementptr ptr, ptr %bases, i64 %position
  store ptr %data, ptr %base
  %next = add i64 %position, 1
  %more = icmp slt i64 %next, %length
  br i1 %more, label %find, label %start
start:
  %arena = load ptr, ptr %bases
  %scratch = getelementptr i8, ptr %arena, i64 %scratch_offset
  %state = call ptr @PyEval_SaveThread()
  %watching = insertvalue %Walk zeroinitializer, ptr @should_stop, 0, 0
  %forking = insertvalue %Walk %watching, ptr @fork, 0, 7
  %with_scratch = insertvalue %Walk %forking, ptr %scratch, 0, 3
  %with_share = insertvalue %Walk %with_scratch, i64 %per_thread, 0, 4
  %with_pool = insertvalue %Walk %with_share, ptr %pool, 1
  %with_fuel = insertvalue %Walk %with_pool, i64 $fuel, 2
  %whole = insertvalue %Walk %with_fuel, ptr %state, 4
  store %Walk %whole, ptr %walk
  %interrupted = call i1 @repeat(ptr %walk, ptr %block, ptr %bases, i64 1, ptr %block)
  call void @PyEval_RestoreThread(ptr %state)
  br i1 %interrupted, label %raise, label %done
raise:
  ret ptr null
done:
  %result = call ptr @PyBool_FromLong(i64 1)
  ret ptr %result
}
""")

WALKER = _TEXT.substitute(
    fuel=1 << 20,  # additions, which take far longer than a reading of the clock
    monotonic=time.CLOCK_MONOTONIC,
    unbroken=int(UNBROKEN_SECONDS * 1e9),
    period=100_000_000,  # in nanoseconds; taking the GIL from a busy thread costs a twentieth of this
    tuple_length=object.__basicsize__,
    tuple_items=tuple.__basicsize__,
    array_data=object.__basicsize__,  # an ndarray's first field
)
