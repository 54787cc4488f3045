# frozen_string_literal: true

require_relative "helper"

class TestBuiltinSchedulerInterface < BuiltinSchedulerTest
  def test_the_description_says_that_it_is_there
    assert_in_out_err(%w[-v], "", /\) \+SCHEDULER /)
  end

  def test_set_scheduler_installs_and_returns_one
    with_scheduler do |scheduler|
      assert_instance_of Fiber::BuiltinScheduler, scheduler
      assert_same scheduler, Fiber.scheduler
      assert_include %i[epoll kqueue], scheduler.backend
      assert_same scheduler, Fiber.set_scheduler(scheduler)
      assert_not_predicate scheduler, :closed?
      assert_not_same scheduler, Fiber.set_scheduler(:builtin)
      assert_predicate scheduler, :closed?
    end
  end

  def test_unknown_symbol_leaves_the_scheduler_alone
    with_scheduler do |scheduler|
      assert_raise_with_message(ArgumentError, /:libuv.*:builtin/) { Fiber.set_scheduler(:libuv) }
      assert_equal [scheduler, false], [Fiber.scheduler, scheduler.closed?]
    end
  end

  def test_no_require_and_no_warning
    assert_in_out_err(%w[-w --disable-gems], <<~RUBY, %w[x])
      Fiber.set_scheduler(:builtin)
      reader, writer = IO.pipe
      Fiber.schedule { puts reader.read(1) }
      Fiber.schedule { writer.write("x") }
    RUBY
  end

  def test_run_leaves_it_open_and_close_removes_it
    with_scheduler do |scheduler|
      seen = []
      Fiber.schedule { sleep(0.001) && (seen << :first) }
      assert_nil scheduler.run
      Fiber.schedule { sleep(0.001) && (seen << :second) }
      assert_equal %i[first], seen
      2.times { assert_nil scheduler.close }
      assert_equal [%i[first second], nil], [seen, Fiber.scheduler]
    end
  end

  def test_schedule_runs_at_once_and_passes_arguments
    with_scheduler do
      seen = []
      fiber = Fiber.schedule(1, key: 2) { |value, key:| seen << [value, key, Fiber.current, Fiber.blocking?] }
      assert_equal [[1, 2, fiber, false]], seen
    end
  end

  def test_every_kind_of_override_sees_calls_from_then_on
    spy = Module.new do
      def kernel_sleep(*)
        Fiber[:calls] << :spy
        super
      end
    end
    overrides = [
      ->(scheduler) { scheduler.extend(spy) },
      ->(scheduler) { scheduler.class.prepend(spy) },
      ->(scheduler) { scheduler.class.include(spy) },
      ->(scheduler) { scheduler.class.define_method(:kernel_sleep, spy.instance_method(:kernel_sleep)) },
      ->(scheduler) { scheduler.define_singleton_method(:kernel_sleep, spy.instance_method(:kernel_sleep)) }
    ]
    overrides.each do |override|
      calls = scheduled(Class.new(Fiber::BuiltinScheduler).new) do |scheduler|
        Fiber[:calls] = []
        sleep 0
        override.call(scheduler)
        2.times { sleep 0 }
        Fiber[:calls]
      end
      assert_equal %i[spy spy], calls
    end
  end

  def test_prepending_to_the_class_itself
    assert_program(<<~RUBY, %w[seen])
      Fiber.schedule do
        sleep 0
        Fiber::BuiltinScheduler.prepend(Module.new { def kernel_sleep(*) = puts("seen") || super })
        sleep 0
      end
    RUBY
  end

  def test_the_direct_path_allocates_nothing
    counts = scheduled do
      near, far = socket_pair
      queue = Thread::Queue.new
      buffer, other = Array.new(2) { String.new(capacity: 16) }
      start { far.write("y") while far.sysread(1, other) && queue.push(1) }
      Array.new(2) do
        before = GC.stat(:total_allocated_objects)
        100.times { near.syswrite("x") && queue.pop && near.sysread(1, buffer) && sleep(0.0001) }
        GC.stat(:total_allocated_objects) - before
      end.tap { near.close }
    end
    assert_operator counts.last, :<, 10 + in_thread { allocations_of_writing }
  end

  def test_scenario_reader_writer_and_failure
    one_report = /\A[^\n]*terminated with exception[^\n]*\n[^\n]*boom(?!.*terminated)/m
    assert_program(<<~RUBY, %w[reader_waits writer_starts writer_done reader_done x 1 boom true true], one_report)
      Fiber.set_scheduler(nil)
      descriptors = -> { (0..63).select { |fd| File.exist?("/dev/fd/\#{fd}") } }
      before = descriptors.call
      waits = 0
      scheduler = Class.new(Fiber::BuiltinScheduler) { define_method(:io_wait) { |*all| (waits += 1) && super(*all) } }.new
      Fiber.set_scheduler(scheduler)
      reader, writer = IO.pipe
      Fiber.schedule { puts "reader_waits"; byte = reader.read(1); puts "reader_done", byte, waits }
      Fiber.schedule { puts "writer_starts"; sleep 0.01; writer.write("x"); puts "writer_done" }
      Fiber.schedule { sleep 0.05; raise "boom" }
      begin; Fiber.set_scheduler(nil); rescue => error; puts error.message; end
      [reader, writer].each(&:close)
      p scheduler.closed?, descriptors.call == before
    RUBY
  end

  def test_scenario_second_pipe_first
    assert_like_threads(%i[second first]) do
      order = []
      (first, first_writer), (second, second_writer) = Array.new(2) { pipe }
      readers = { first:, second: }.map { |name, io| start { io.read(1) && (order << name) } }
      second_writer.write("x")
      readers.last.value
      first_writer.write("x")
      readers.first.value
    end
  end

  def test_scenario_end_of_file
    assert_waits(nil) do
      reader, writer = pipe
      [-> { reader.read(1) }, -> { writer.close }]
    end
  end

  def test_scenario_computing_delays_a_timer_until_it_waits
    assert_in_fibers(%i[computed timer went_on]) do
      order = []
      start { sleep(0.01) && (order << :timer) }
      start do
        finish = now + 0.03
        nil while now < finish
        order << :computed
        sleep 0
        order << :went_on
      end.value
    end
  end

  def test_timers_fire_in_order_and_never_early
    durations = (0...100).map { |step| step * 0.0003 }.shuffle(random: Random.new(1))
    woken = []
    with_scheduler do
      fibers = durations.map do |duration|
        Fiber.schedule do
          due = now + duration
          sleep(duration)
          woken << [duration, now >= due]
        end
      end
      fibers.values_at(*durations.each_index.select(&:odd?)).each(&:kill)
    end
    assert_equal [true], woken.map(&:last).uniq
    assert_empty durations.each_slice(2).map(&:first) - woken.map(&:first)

    order = []
    deadlines = {} # a pause between two starts may change their order
    with_scheduler do
      [3, 1, 4, 0, 2].each do |rank|
        earliest = now + (0.05 * rank)
        Fiber.schedule { sleep(0.05 * rank) && (order << rank) }
        deadlines[rank] = earliest..(now + (0.05 * rank))
      end
    end
    assert_equal [0, 1, 2, 3, 4], order.sort
    assert_empty(order.combination(2).reject { |sooner, later| deadlines[sooner].begin <= deadlines[later].end })
  end

  def test_thousands_of_timers_keep_their_order_as_others_are_cancelled
    random = Random.new(1)
    woken = []
    latest = {}
    with_scheduler do
      fibers = Array.new(3000) do |number|
        duration = 0.2 + random.rand(0.05)
        earliest = now + duration
        Fiber.schedule { sleep(duration) && (woken << [number, earliest]) }.tap { latest[number] = now + duration }
      end
      fibers.each_slice(3) { |first, *| first.kill }
    end
    assert_empty (0...3000).reject { |number| (number % 3).zero? } - woken.map(&:first)
    assert_empty(woken.each_cons(2).reject { |(_, earliest), (number, _)| earliest <= latest[number] })
  end

  private

  # IO#write makes a frozen copy of its argument, with or without a scheduler.
  def allocations_of_writing
    near, = socket_pair
    before = GC.stat(:total_allocated_objects)
    100.times { near.syswrite("x") && near.write("y") }
    GC.stat(:total_allocated_objects) - before
  end
end
