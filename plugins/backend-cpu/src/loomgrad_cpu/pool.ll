; A thread pool. The caller and the workers claim a kernel's groups one at a time, so the caller
; never waits for a worker that is asleep or was not given a core.
;
; A kernel is `void(ptr arguments, i64 group, ptr local_memory)`. Workers sleep on Python's own
; locks, which exist on every system and need no GIL. `PAUSE` stands for the processor's spin hint,
; and `REFETCH` for what it needs before it runs code that another thread has loaded.

%Worker = type { ptr, ptr, ptr, i64, [4 x i64] }  ; pool, lock, local memory, is asleep
%Pool = type {
  i64, [15 x i64],       ; 0: the unclaimed groups, as first | end << 32
  i64, [15 x i64],       ; 2: how many groups are unfinished
  ptr, ptr,              ; 4: the kernel and its arguments
  ptr, ptr,              ; 6: acquire_lock and release_lock
  ptr, i64, ptr, i64     ; 8: the workers, their number, the caller's local memory, spins before sleep
}

; Runs groups until none is unclaimed. The caller takes from the front and workers from the back,
; so that a thread tends to get the same data as in the previous kernel.
define internal void @drain(ptr %pool, ptr %local, i1 %from_front) nounwind {
entry:
  %unfinished = getelementptr %Pool, ptr %pool, i32 0, i32 2
  %kernel_at = getelementptr %Pool, ptr %pool, i32 0, i32 4
  %arguments_at = getelementptr %Pool, ptr %pool, i32 0, i32 5
  %step = select i1 %from_front, i64 1, i64 -4294967296
  br label %look
look:
  %span = load atomic i64, ptr %pool acquire, align 8
  %first = and i64 %span, 4294967295
  %end = lshr i64 %span, 32
  %any = icmp ult i64 %first, %end
  br i1 %any, label %claim, label %done
claim:
  %rest = add i64 %span, %step
  %exchange = cmpxchg ptr %pool, i64 %span, i64 %rest acq_rel acquire
  %claimed = extractvalue { i64, i1 } %exchange, 1
  br i1 %claimed, label %run, label %look
run:
  %last = sub i64 %end, 1
  %group = select i1 %from_front, i64 %first, i64 %last
  %kernel = load ptr, ptr %kernel_at
  %arguments = load ptr, ptr %arguments_at
  REFETCH
  call void %kernel(ptr %arguments, i64 %group, ptr %local)
  atomicrmw sub ptr %unfinished, i64 1 release
  br label %look
done:
  ret void
}

define internal i1 @has_work(ptr %pool) nounwind {
  %span = load atomic i64, ptr %pool seq_cst, align 8
  %first = and i64 %span, 4294967295
  %end = lshr i64 %span, 32
  %any = icmp ult i64 %first, %end
  ret i1 %any
}

; A worker thread's main loop: it runs groups, spins for more, and then sleeps.
define void @work(ptr %worker) nounwind {
entry:
  %pool = load ptr, ptr %worker
  %lock_at = getelementptr %Worker, ptr %worker, i32 0, i32 1
  %lock = load ptr, ptr %lock_at
  %local_at = getelementptr %Worker, ptr %worker, i32 0, i32 2
  %local = load ptr, ptr %local_at
  %asleep = getelementptr %Worker, ptr %worker, i32 0, i32 3
  %acquire_at = getelementptr %Pool, ptr %pool, i32 0, i32 6
  %acquire = load ptr, ptr %acquire_at
  %patience_at = getelementptr %Pool, ptr %pool, i32 0, i32 11
  %patience = load i64, ptr %patience_at
  br label %busy
busy:
  call void @drain(ptr %pool, ptr %local, i1 false)
  br label %spin
spin:
  %spins = phi i64 [ 0, %busy ], [ %more, %idle ]
  %found = call i1 @has_work(ptr %pool)
  br i1 %found, label %busy, label %idle
idle:
  PAUSE
  %more = add i64 %spins, 1
  %patient = icmp ult i64 %more, %patience
  br i1 %patient, label %spin, label %doze
doze:
  store atomic i64 1, ptr %asleep seq_cst, align 8
  %missed = call i1 @has_work(ptr %pool)
  br i1 %missed, label %retract, label %sleep
retract:  ; whoever clears the flag decides: if the caller did, it releases the lock too
  %was = atomicrmw xchg ptr %asleep, i64 0 seq_cst
  %mine = icmp eq i64 %was, 1
  br i1 %mine, label %busy, label %sleep
sleep:
  call i32 %acquire(ptr %lock, i32 1)
  br label %busy
}

define internal void @wake(ptr %pool, i64 %wanted) nounwind {
entry:
  %release_at = getelementptr %Pool, ptr %pool, i32 0, i32 7
  %release = load ptr, ptr %release_at
  %workers_at = getelementptr %Pool, ptr %pool, i32 0, i32 8
  %workers = load ptr, ptr %workers_at
  %count_at = getelementptr %Pool, ptr %pool, i32 0, i32 9
  %all = load i64, ptr %count_at
  %count = call i64 @llvm.umin.i64(i64 %all, i64 %wanted)
  br label %each
each:
  %number = phi i64 [ 0, %entry ], [ %following, %next ]
  %remains = icmp ult i64 %number, %count
  br i1 %remains, label %look, label %done
look:
  %asleep = getelementptr %Worker, ptr %workers, i64 %number, i32 3
  %flag = load atomic i64, ptr %asleep seq_cst, align 8
  %sleeps = icmp eq i64 %flag, 1
  br i1 %sleeps, label %clear, label %next
clear:
  %was = atomicrmw xchg ptr %asleep, i64 0 seq_cst
  %mine = icmp eq i64 %was, 1
  br i1 %mine, label %rouse, label %next
rouse:
  %lock_at = getelementptr %Worker, ptr %workers, i64 %number, i32 1
  %lock = load ptr, ptr %lock_at
  call void %release(ptr %lock)
  br label %next
next:
  %following = add i64 %number, 1
  br label %each
done:
  ret void
}

; Runs commands in order. Each is 64-bit words: kernel, groups, number of arguments, the arguments.
; A null kernel ends them.
define void @run(ptr %pool, ptr %commands) nounwind {
entry:
  %unfinished = getelementptr %Pool, ptr %pool, i32 0, i32 2
  %kernel_at = getelementptr %Pool, ptr %pool, i32 0, i32 4
  %arguments_at = getelementptr %Pool, ptr %pool, i32 0, i32 5
  %local_at = getelementptr %Pool, ptr %pool, i32 0, i32 10
  %local = load ptr, ptr %local_at
  br label %each
each:
  %command = phi ptr [ %commands, %entry ], [ %following, %alone ], [ %following, %wait ]
  %kernel = load ptr, ptr %command
  %finished = icmp eq ptr %kernel, null
  br i1 %finished, label %done, label %decode
decode:
  %groups_at = getelementptr i64, ptr %command, i64 1
  %groups = load i64, ptr %groups_at
  %length_at = getelementptr i64, ptr %command, i64 2
  %length = load i64, ptr %length_at
  %arguments = getelementptr i64, ptr %command, i64 3
  %following = getelementptr i64, ptr %arguments, i64 %length
  %single = icmp eq i64 %groups, 1
  br i1 %single, label %alone, label %share
alone:
  call void %kernel(ptr %arguments, i64 0, ptr %local)
  br label %each
share:
  store ptr %kernel, ptr %kernel_at
  store ptr %arguments, ptr %arguments_at
  store atomic i64 %groups, ptr %unfinished monotonic, align 8
  %span = shl i64 %groups, 32
  store atomic i64 %span, ptr %pool seq_cst, align 8
  %helpers = sub i64 %groups, 1
  call void @wake(ptr %pool, i64 %helpers)
  call void @drain(ptr %pool, ptr %local, i1 true)
  br label %wait
wait:
  PAUSE
  %left = load atomic i64, ptr %unfinished acquire, align 8
  %over = icmp eq i64 %left, 0
  br i1 %over, label %each, label %wait
done:
  ret void
}

declare i64 @llvm.umin.i64(i64, i64)
