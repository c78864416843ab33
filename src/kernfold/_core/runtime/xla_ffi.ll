; XLA FFI handlers that run kernfold's programs. The layouts follow xla/ffi/api/c_api.h, API 0.1.
;
; A call has one attribute, the plan: an array of i64 that holds the program's id, the number of
; stages, the most threads to use, (blocks, width) for each stage, the place of each operand and
; then of each result among the kernel's words, and those words. Each buffer's address goes to its place.
; The width is a block's threads on a GPU, and the blocks in one task on a CPU.

%Buffers = type { i64, ptr, i64, ptr, ptr }             ; size at 2, items at 4
%Attributes = type { i64, ptr, i64, ptr, ptr, ptr }     ; items at 5
%Frame = type { i64, ptr, ptr, ptr, i32, %Buffers, %Buffers, %Attributes }
%Buffer = type { i64, ptr, i32, ptr }                   ; data at 3
%Array = type { i32, i64, ptr }
%Extension = type { i64, i32, ptr, ptr }                ; kind at 1, metadata at 3
%Metadata = type { i64, i64, ptr, i32, i32, i32 }       ; major, minor and traits at 3, 4 and 5
%Api = type { i64, ptr, i64, ptr, i32, i32, ptr, [13 x ptr] }
%Request = type { i64, ptr, ptr, ptr, ptr }             ; the arguments of any API function
%Program = type { ptr, i64, ptr, [0 x ptr] }            ; next, id, cuLaunchKernelEx, entries
%Config = type { [7 x i32], ptr, ptr, i32 }             ; grid, block and shared memory, stream, attributes, their count
%Job = type { ptr, ptr, i64, i64, i64, i64, i64 }       ; entry, words, blocks, step, next, done, owners

@programs = internal global ptr null
; The attribute PROGRAMMATIC_STREAM_SERIALIZATION, set to 1.
@early = private constant { i64, i64, [7 x i64] } { i64 6, i64 1, [7 x i64] zeroinitializer }
@unknown = private constant [69 x i8] c"This kernfold kernel is not loaded. Trace the function again to run.\00"
@refused = private constant [46 x i8] c"CUDA refused to launch a kernel of kernfold. \00"

declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @sched_yield()
declare i64 @llvm.smin.i64(i64, i64)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)

define void @list_program(ptr %program) {
  %head = load ptr, ptr @programs
  store ptr %head, ptr %program
  store atomic ptr %program, ptr @programs release, align 8
  ret void
}

define ptr @run_on_cpu(ptr %frame) {
  %error = call ptr @handle(ptr %frame, ptr @stage_on_cpu)
  ret ptr %error
}

define ptr @run_on_cuda(ptr %frame) {
  %error = call ptr @handle(ptr %frame, ptr @stage_on_cuda)
  ret ptr %error
}

define ptr @run_in_python(ptr %frame) {
  %error = call ptr @handle(ptr %frame, ptr @stage_in_python)
  ret ptr %error
}

; The entry gives null, or the message of an error.
define internal ptr @stage_in_python(ptr %frame, ptr %program, ptr %entry, ptr %words, i64 %count, i64 %blocks, i64 %width, i64 %threads) {
start:
  %message = call ptr %entry(ptr %words)
  %fine = icmp eq ptr %message, null
  br i1 %fine, label %done, label %failed
failed:
  %error = call ptr @fail(ptr %frame, ptr %message)
  ret ptr %error
done:
  ret ptr null
}

define internal i64 @word(ptr %words, i64 %at) {
  %address = getelementptr i64, ptr %words, i64 %at
  %word = load i64, ptr %address
  ret i64 %word
}

; Call the API function at %position with up to three arguments, and return what it left in the second.
define internal ptr @ask(ptr %frame, i64 %position, i64 %size, ptr %a, ptr %b, ptr %c, ptr %error.out) {
  %request = alloca %Request
  %r0 = insertvalue %Request zeroinitializer, i64 %size, 0
  %r1 = insertvalue %Request %r0, ptr %a, 2
  %r2 = insertvalue %Request %r1, ptr %b, 3
  %r3 = insertvalue %Request %r2, ptr %c, 4
  store %Request %r3, ptr %request
  %api.at = getelementptr %Frame, ptr %frame, i64 0, i32 2
  %api = load ptr, ptr %api.at
  %function.at = getelementptr %Api, ptr %api, i64 0, i32 7, i64 %position
  %function = load ptr, ptr %function.at
  %error = call ptr %function(ptr %request)
  store ptr %error, ptr %error.out
  %answer.at = getelementptr %Request, ptr %request, i64 0, i32 3
  %answer = load ptr, ptr %answer.at
  ret ptr %answer
}

define internal ptr @fail(ptr %frame, ptr %message) {
  %error.at = alloca ptr
  ; Error_Create, with the code INTERNAL
  call ptr @ask(ptr %frame, i64 0, i64 28, ptr %message, ptr inttoptr (i64 13 to ptr), ptr null, ptr %error.at)
  %error = load ptr, ptr %error.at
  ret ptr %error
}

define internal ptr @context(ptr %frame) {
  %at = getelementptr %Frame, ptr %frame, i64 0, i32 3
  %context = load ptr, ptr %at
  ret ptr %context
}

; Write each buffer's address into %words at the next of %places, and return the places that are left.
define internal ptr @place_buffers(ptr %buffers, ptr %places, ptr %words) {
start:
  %count = call i64 @word(ptr %buffers, i64 2)
  %items.at = getelementptr %Buffers, ptr %buffers, i64 0, i32 4
  %items = load ptr, ptr %items.at
  br label %test
test:
  %at = phi i64 [0, %start], [%after, %copy]
  %place.at = getelementptr i64, ptr %places, i64 %at
  %more = icmp slt i64 %at, %count
  br i1 %more, label %copy, label %done
copy:
  %item.at = getelementptr ptr, ptr %items, i64 %at
  %item = load ptr, ptr %item.at
  %data.at = getelementptr %Buffer, ptr %item, i64 0, i32 3
  %data = load ptr, ptr %data.at
  %place = load i64, ptr %place.at
  %target = getelementptr ptr, ptr %words, i64 %place
  store ptr %data, ptr %target
  %after = add i64 %at, 1
  br label %test
done:
  ret ptr %place.at
}

define internal ptr @handle(ptr %frame, ptr %run_stage) {
start:
  %extension.at = getelementptr %Frame, ptr %frame, i64 0, i32 1
  %extension = load ptr, ptr %extension.at
  %extended = icmp ne ptr %extension, null
  br i1 %extended, label %inspect, label %read_plan
inspect:
  %kind.at = getelementptr %Extension, ptr %extension, i64 0, i32 1
  %kind = load i32, ptr %kind.at
  %is_query = icmp eq i32 %kind, 1
  br i1 %is_query, label %describe, label %read_plan
describe:
  %metadata.at = getelementptr %Extension, ptr %extension, i64 0, i32 3
  %metadata = load ptr, ptr %metadata.at
  %version.at = getelementptr %Metadata, ptr %metadata, i64 0, i32 1
  ; The trait 1 lets XLA capture these launches in a CUDA graph.
  store { i64, ptr, i32, i32, i32 } { i64 24, ptr null, i32 0, i32 1, i32 1 }, ptr %version.at
  ret ptr null
read_plan:
  %attributes.at = getelementptr %Frame, ptr %frame, i64 0, i32 7, i32 5
  %attributes = load ptr, ptr %attributes.at
  %array = load ptr, ptr %attributes
  %length = call i64 @word(ptr %array, i64 1)
  %plan.at = getelementptr %Array, ptr %array, i64 0, i32 2
  %plan = load ptr, ptr %plan.at
  %id = call i64 @word(ptr %plan, i64 0)
  %stages = call i64 @word(ptr %plan, i64 1)
  %threads = call i64 @word(ptr %plan, i64 2)
  %pairs = getelementptr i64, ptr %plan, i64 3
  %newest = load atomic ptr, ptr @programs acquire, align 8
  br label %search
search:
  %program = phi ptr [%newest, %read_plan], [%older, %compare]
  %exhausted = icmp eq ptr %program, null
  br i1 %exhausted, label %not_found, label %compare
compare:
  %older = load ptr, ptr %program
  %its_id = call i64 @word(ptr %program, i64 1)
  %found = icmp eq i64 %its_id, %id
  br i1 %found, label %pack, label %search
not_found:
  %unknown = call ptr @fail(ptr %frame, ptr @unknown)
  ret ptr %unknown
pack:
  %inputs = getelementptr %Frame, ptr %frame, i64 0, i32 5
  %outputs = getelementptr %Frame, ptr %frame, i64 0, i32 6
  %input_count = call i64 @word(ptr %inputs, i64 2)
  %output_count = call i64 @word(ptr %outputs, i64 2)
  %buffer_count = add i64 %input_count, %output_count
  %places = getelementptr [2 x i64], ptr %pairs, i64 %stages
  %given = getelementptr i64, ptr %places, i64 %buffer_count
  %pair_words = shl i64 %stages, 1
  %header = add i64 %pair_words, 3
  %before_words = add i64 %header, %buffer_count
  %count = sub i64 %length, %before_words
  %bytes = shl i64 %count, 3
  %words = alloca i64, i64 %count
  call void @llvm.memcpy.p0.p0.i64(ptr %words, ptr %given, i64 %bytes, i1 false)
  %output_places = call ptr @place_buffers(ptr %inputs, ptr %places, ptr %words)
  call ptr @place_buffers(ptr %outputs, ptr %output_places, ptr %words)
  br label %run
run:
  %stage = phi i64 [0, %pack], [%next_stage, %run]
  %pair = getelementptr [2 x i64], ptr %pairs, i64 %stage
  %blocks = call i64 @word(ptr %pair, i64 0)
  %width = call i64 @word(ptr %pair, i64 1)
  %entry.at = getelementptr %Program, ptr %program, i64 0, i32 3, i64 %stage
  %entry = load ptr, ptr %entry.at
  %error = call ptr %run_stage(ptr %frame, ptr %program, ptr %entry, ptr %words, i64 %count, i64 %blocks, i64 %width, i64 %threads)
  %next_stage = add i64 %stage, 1
  %remaining = icmp slt i64 %next_stage, %stages
  %fine = icmp eq ptr %error, null
  %go_on = and i1 %remaining, %fine
  br i1 %go_on, label %run, label %done
done:
  ret ptr %error
}

define internal ptr @stage_on_cuda(ptr %frame, ptr %program, ptr %kernel, ptr %words, i64 %count, i64 %blocks, i64 %width, i64 %threads) {
start:
  %error.at = alloca ptr
  %bytes.at = alloca i64
  %extra = alloca [5 x ptr]
  %config = alloca %Config
  %context = call ptr @context(ptr %frame)
  ; Stream_Get
  %stream = call ptr @ask(ptr %frame, i64 4, i64 32, ptr %context, ptr null, ptr null, ptr %error.at)
  %error = load ptr, ptr %error.at
  %has_stream = icmp eq ptr %error, null
  br i1 %has_stream, label %launch, label %done
launch:
  %bytes = shl i64 %count, 3
  store i64 %bytes, ptr %bytes.at
  %e0 = insertvalue [5 x ptr] [ptr inttoptr (i64 1 to ptr), ptr null, ptr inttoptr (i64 2 to ptr), ptr null, ptr null], ptr %words, 1
  %e1 = insertvalue [5 x ptr] %e0, ptr %bytes.at, 3
  store [5 x ptr] %e1, ptr %extra
  %launcher.at = getelementptr %Program, ptr %program, i64 0, i32 2
  %launcher = load ptr, ptr %launcher.at
  %grid = trunc i64 %blocks to i32
  %block = trunc i64 %width to i32
  ; The upper half of the width is the shared memory.
  %shared.wide = lshr i64 %width, 32
  %shared = trunc i64 %shared.wide to i32
  ; The upper half of the blocks is 1 if the kernel may start early.
  %early.wide = lshr i64 %blocks, 32
  %early = trunc i64 %early.wide to i32
  %c0 = insertvalue %Config { [7 x i32] [i32 1, i32 1, i32 1, i32 1, i32 1, i32 1, i32 0], ptr null, ptr @early, i32 0 }, i32 %grid, 0, 0
  %c1 = insertvalue %Config %c0, i32 %block, 0, 3
  %c2 = insertvalue %Config %c1, i32 %shared, 0, 6
  %c3 = insertvalue %Config %c2, ptr %stream, 1
  %c4 = insertvalue %Config %c3, i32 %early, 3
  store %Config %c4, ptr %config
  %status = call i32 %launcher(ptr %config, ptr %kernel, ptr null, ptr %extra)
  %launched = icmp eq i32 %status, 0
  br i1 %launched, label %done, label %failed
failed:
  %refused = call ptr @fail(ptr %frame, ptr @refused)
  ret ptr %refused
done:
  ret ptr %error
}

; The caller takes tasks too, so the stage ends even if XLA's pool never starts a helper.
; A helper may start after that, so the job is on the heap and its last owner frees it.
define internal ptr @stage_on_cpu(ptr %frame, ptr %program, ptr %entry, ptr %words, i64 %count, i64 %blocks, i64 %step, i64 %threads) {
start:
  %error.at = alloca ptr
  %small = icmp sle i64 %blocks, %step
  br i1 %small, label %alone, label %share
alone:
  call void %entry(ptr %words, i64 0, i64 %blocks)
  ret ptr null
share:
  %job = call ptr @malloc(i64 56)
  %j0 = insertvalue %Job { ptr null, ptr null, i64 0, i64 0, i64 0, i64 0, i64 1 }, ptr %entry, 0
  %j1 = insertvalue %Job %j0, ptr %words, 1
  %j2 = insertvalue %Job %j1, i64 %blocks, 2
  %j3 = insertvalue %Job %j2, i64 %step, 3
  store %Job %j3, ptr %job
  %done.at = getelementptr %Job, ptr %job, i64 0, i32 5
  %owners.at = getelementptr %Job, ptr %job, i64 0, i32 6
  %context = call ptr @context(ptr %frame)
  %tasks = udiv i64 %blocks, %step
  %helpers.most = sub i64 %threads, 1
  %helpers = call i64 @llvm.smin.i64(i64 %tasks, i64 %helpers.most)
  br label %test
test:
  %asked = phi i64 [0, %share], [%asked.next, %ask]
  %more = icmp slt i64 %asked, %helpers
  br i1 %more, label %ask, label %work
ask:
  atomicrmw add ptr %owners.at, i64 1 seq_cst
  ; ThreadPool_Schedule
  call ptr @ask(ptr %frame, i64 11, i64 40, ptr %context, ptr @help, ptr %job, ptr %error.at)
  %error = load ptr, ptr %error.at
  %asked.next = add i64 %asked, 1
  %scheduled = icmp eq ptr %error, null
  br i1 %scheduled, label %test, label %no_pool
no_pool:
  ; Error_Destroy
  call ptr @ask(ptr %frame, i64 2, i64 24, ptr %error, ptr null, ptr null, ptr %error.at)
  call void @release(ptr %job)
  br label %work
work:
  call void @take_tasks(ptr %job)
  br label %wait
wait:
  %done = load atomic i64, ptr %done.at seq_cst, align 8
  %finished = icmp eq i64 %done, %blocks
  br i1 %finished, label %leave, label %yield
yield:
  call i32 @sched_yield()
  br label %wait
leave:
  call void @release(ptr %job)
  ret ptr null
}

; PyTorch's threads spin between its operations, so they take the tasks. `torch_parallel_for` waits for them all.
define i32 @run_for_torch(ptr %parallel_for, ptr %entry, ptr %words, i64 %blocks, i64 %step, i64 %threads) {
  %job = alloca %Job
  %j0 = insertvalue %Job zeroinitializer, ptr %entry, 0
  %j1 = insertvalue %Job %j0, ptr %words, 1
  %j2 = insertvalue %Job %j1, i64 %blocks, 2
  %j3 = insertvalue %Job %j2, i64 %step, 3
  store %Job %j3, ptr %job
  %status = call i32 %parallel_for(i64 0, i64 %threads, i64 1, ptr @help_torch, ptr %job)
  ret i32 %status
}

define internal void @help_torch(i64 %first, i64 %last, ptr %job) {
  call void @take_tasks(ptr %job)
  ret void
}

define internal void @help(ptr %job) {
  call void @take_tasks(ptr %job)
  call void @release(ptr %job)
  ret void
}

define internal void @take_tasks(ptr %job) {
start:
  %entry = load ptr, ptr %job
  %words.at = getelementptr %Job, ptr %job, i64 0, i32 1
  %words = load ptr, ptr %words.at
  %blocks = call i64 @word(ptr %job, i64 2)
  %step = call i64 @word(ptr %job, i64 3)
  %next.at = getelementptr %Job, ptr %job, i64 0, i32 4
  %done.at = getelementptr %Job, ptr %job, i64 0, i32 5
  br label %take
take:
  %first = atomicrmw add ptr %next.at, i64 %step seq_cst
  %left = sub i64 %blocks, %first
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %run, label %done
run:
  %taken = call i64 @llvm.smin.i64(i64 %left, i64 %step)
  %last = add i64 %first, %taken
  call void %entry(ptr %words, i64 %first, i64 %last)
  atomicrmw add ptr %done.at, i64 %taken seq_cst
  br label %take
done:
  ret void
}

define internal void @release(ptr %job) {
start:
  %owners.at = getelementptr %Job, ptr %job, i64 0, i32 6
  %owners = atomicrmw sub ptr %owners.at, i64 1 seq_cst
  %last = icmp eq i64 %owners, 1
  br i1 %last, label %free, label %done
free:
  call void @free(ptr %job)
  br label %done
done:
  ret void
}
