# frozen_string_literal: true

require_relative "helper"

# Pointers into a fiber's stack, or into a buffer, that others hold while it waits.
class TestBuiltinSchedulerStackPointers < BuiltinSchedulerTest
  # Makes what survives old, and reuses the slots of what does not.
  CHURN = "churn = -> { 3.times { GC.start(full_mark: false); Array.new(2000) { +'junk' } } }"

  { a_sibling: "start", a_thread: "Thread.new" }.each do |name, other|
    define_method("test_a_c_block_is_called_by_#{name}") do
      assert_program_like_threads(<<~RUBY, %w[true] * 8)
        #{CHURN}
        words = %w[b d a c]
        remote = Enumerator.new do |out|
          #{other} { words.each { |word| sleep 0.001; churn.call; #{other} { out << word * 2 }.value }; churn.call }.value
        end
        [[:sum, ""], [:inject, :+], [:max], [:minmax], [:max_by, 2], [:sort_by], [:group_by], [:uniq]].each do |name, *arguments|
          block = :succ.to_proc if name.end_with?("_by")
          p remote.send(name, *arguments, &block) == words.map { it * 2 }.send(name, *arguments, &block)
        end
      RUBY
    end

    define_method("test_#{name}_writes_to_the_stack_of_an_extension") do
      assert_program_like_threads(<<~RUBY, %w[stored] * 3)
        require "-test-/builtin_scheduler"
        #{CHURN}
        3.times do
          kept = Bug::Scheduler.lend_slot do
            #{other} { sleep 0.001; churn.call; #{other} { Bug::Scheduler.store("stored") }.value; churn.call }.value
          end
          puts kept
        end
      RUBY
    end
  end

  def test_a_gc_inside_a_heap_walk_sees_parked_stacks
    ["reachable_objects_from(parked)", "reachable_objects_from(scheduler)", "dump(parked)", "memsize_of(parked)"].each do |walk|
      assert_program(<<~RUBY, %w[kept sent], message: walk)
        require "objspace"
        require "-test-/builtin_scheduler"
        #{CHURN}
        reader, writer = IO.pipe
        text = nil
        parked = Fiber.schedule { puts Bug::Scheduler.lend_slot { Bug::Scheduler.store("kept"); text = reader.read }, text }
        GC.stress = true
        ObjectSpace.#{walk}
        GC.stress = false
        churn.call
        writer.write("sent")
        writer.close
      RUBY
    end
  end

  CALLCC = "$VERBOSE = nil; require 'continuation'"

  def test_a_timeout_that_callcc_leaves_stays_open
    needs_callcc
    # CRuby's test runner asks for the smallest stacks, which an unoptimized Ruby would overflow here.
    env = %w[THREAD FIBER].to_h { |owner| ["RUBY_#{owner}_MACHINE_STACK_SIZE", (1 << 20).to_s] }
    assert_program_like_threads(<<~RUBY, %w[ArgumentError fine], env:)
      #{CALLCC}
      overwrite = ->(depth) { depth.zero? ? Timeout.timeout(600) { sleep 0 } : [depth].each { overwrite.call(depth - 1) } }
      p(outcome do
        callcc { |out| Timeout.timeout(0.05, ArgumentError) { out.call } }
        overwrite.call(5)
        GC.start
        sleep 10
      end)
      sleep 0.001
      puts "fine"
    RUBY
  end

  def test_a_timeout_that_callcc_leaves_ends_with_its_task
    needs_callcc
    assert_program_like_threads(<<~RUBY, %w[fine] * 3)
      #{CALLCC}
      start { callcc { |out| Timeout.timeout(0.02) { out.call } } }.value
      GC.start
      puts Array.new(3) { start { sleep(0.05) && "fine" } }.map(&:value)
    RUBY
  end

  def test_callcc_back_into_a_finished_timeout
    needs_callcc
    assert_program_like_threads(<<~RUBY, %w[3 Timeout::Error])
      #{CALLCC}
      again = nil
      rounds = 0
      Timeout.timeout(600) { callcc { again = it }; sleep 0.001 }
      GC.start
      again.call if (rounds += 1) < 3
      p rounds, outcome { Timeout.timeout(0.001) { sleep 10 } }
    RUBY
  end

  # `inside` runs its block in a fiber that could be left in each way, and `leave` tries them all.
  EXITS = <<~RUBY.freeze
    #{CALLCC}
    earlier = nil
    inside = ->(&block) { Fiber.new { callcc { earlier = it } ? block.call : puts("jumped") }.resume }
    leave = lambda do
      p [-> { Fiber.yield }, -> { Fiber.new {}.transfer }, -> { callcc {} }, -> { earlier.call(nil) }].map { |way| outcome(&way) }
      p Enumerator.new { it << :resumed }.next
    end
  RUBY
  REFUSED = ["[FiberError, FiberError, FiberError, FiberError]", ":resumed"].freeze

  { read: "reader.read(1)", select: "IO.select([reader])", queue: "queue.pop" }.each do |name, wait|
    define_method("test_a_trap_handler_cannot_leave_a_#{name}_wait") do
      needs_callcc
      assert_program(<<~RUBY, [*REFUSED, "woke", "left"])
        #{EXITS}
        reader, writer = IO.pipe
        queue = Thread::Queue.new
        trap(:USR1) { leave.call; writer.syswrite("x"); queue.close }
        Fiber.schedule { sleep 0; Process.kill(:USR1, $$) }
        puts inside.call { #{wait}; puts "woke"; Fiber.yield("left") }
      RUBY
    end
  end

  { io_read: "reader.read(1)", io_wait: "reader.read(1)", io_write: "writer.write('x')", block: "queue.pop" }.each do |hook, call|
    define_method("test_an_override_of_#{hook}_cannot_leave_its_call") do
      needs_callcc
      assert_program(<<~RUBY, [*REFUSED, "left"])
        #{EXITS}
        reader, writer = IO.pipe
        queue = Thread::Queue.new
        armed = false
        scheduler.define_singleton_method(:#{hook}) { |*all| (armed = false; leave.call) if armed; super(*all) }
        Fiber.schedule { sleep 0; queue.close; writer.write("x") }
        Fiber.schedule { puts inside.call { armed = true; #{call}; Fiber.yield("left") } }
      RUBY
    end
  end

  # Only inside another callback does a resumed fiber's call go to a worker.
  def test_a_workers_callback_cannot_leave_its_call
    needs_callcc
    assert_program(<<~RUBY, [*REFUSED, "left"])
      require "-test-/builtin_scheduler"
      #{EXITS}
      reader, writer = IO.pipe
      writer.write("x")
      Fiber.schedule { puts Bug::Scheduler.offload(reader.fileno) { inside.call { Bug::Scheduler.offload(reader.fileno, &leave); Fiber.yield("left") } } }
    RUBY
  end

  { free: "parent.free", resize: "parent.resize(0)", transfer: "parent.transfer.free" }.each do |name, release|
    define_method("test_a_waiting_slice_notices_its_parents_#{name}") do
      assert_program(<<~RUBY, ["[IO::Buffer::InvalidatedError, true, 900]"] * 4)
        Fiber.schedule do
          [-> { IO.pipe }, -> { UNIXSocket.pair }].product([true, false]) do |connect, nonblock|
            reader, writer = connect.call.each { it.nonblock = nonblock }
            parent = IO::Buffer.new(1000)
            slice = parent.slice(50, 900)
            reading = start { slice.read(reader, 900) }
            #{release}
            neighbours = Array.new(50) { "n" * 999 }
            writer.write("x" * 900)
            writer.close
            p [reading.value, neighbours.all?("n" * 999), reader.read.size]
          end
        end
      RUBY
    end
  end

  def test_a_waiting_write_sends_nothing_from_a_freed_parent
    assert_program(<<~RUBY, ["[IO::Buffer::InvalidatedError, 0]"])
      Fiber.schedule do
        reader, writer = IO.pipe
        filled = fill(writer)
        parent = IO::Buffer.new(1000)
        slice = parent.slice(50, 900)
        writing = start { slice.write(writer, 900) }
        parent.free
        reader.read(filled)
        p [writing.value, writer.close || reader.read.size]
      end
    RUBY
  end

  def test_the_string_of_a_waiting_read_is_locked
    [->(io, text) { io.read(2, text) }, ->(io, text) { io.sysread(2, text) }, ->(io, text) { io.recv(2, 0, text) }].each do |read|
      assert_like_threads([RuntimeError, "ab"]) do
        near, far = blocking(socket_pair)
        text = +""
        reading = start { read.call(near, text) }
        [outcome { text.replace("x" * 5000) }, far.write("ab") && reading.value]
      end
    end
  end

  def test_a_waiting_write_sends_its_string_as_it_was
    [->(io, text) { io.write(text) }, ->(io, text) { io.write("a", text) }, ->(io, text) { io.syswrite(text) }].each do |write|
      assert_like_threads("a") do
        reader, writer = blocking(pipe)
        text = "a" * 300_000
        start { write.call(writer, text) && writer.close }
        text.tr!("a", "b").clear
        GC.start(full_mark: false)
        reader.read.squeeze
      end
    end
  end
end
