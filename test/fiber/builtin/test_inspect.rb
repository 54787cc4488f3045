# frozen_string_literal: true

require_relative "helper"
require "stringio"

class TestBuiltinSchedulerInspect < BuiltinSchedulerTest
  def test_waits
    reader, = pipe
    gate, feed = pipe
    queue = Thread::Queue.new
    mutex = Thread::Mutex.new
    pid = spawn("read line; exit", in: gate)
    with_scheduler do |scheduler|
      waits = [-> { reader.read }, -> { mutex.synchronize { sleep 60 } }, -> { mutex.lock }, -> { queue.pop },
               -> { Process.wait(pid) }, -> { IO.select([reader]) }, -> { sleep 0 }]
      fibers = waits.map { |wait| Fiber.schedule { wait.call } }
      seen = scheduler.waits
      assert_equal(fibers, seen.map { |wait| wait[:fiber] })
      assert_equal([[:io, reader, IO::READABLE], [:timer, nil, nil], [:lock, mutex, nil], [:queue, queue, nil]],
                   seen.first(4).map { |wait| wait.values_at(:waiting_for, :target, :events) })
      assert_equal([[:child, pid], [:select, [reader.fileno]], [:ready, nil]], seen.last(3).map { |wait| wait.values_at(:waiting_for, :target) })
      assert_equal [nil, true], [seen[0][:deadline], (now..now + 60).cover?(seen[1][:deadline])]
      fibers.reverse_each(&:kill)
    end
  ensure
    feed.puts
    Process.wait(pid)
  end

  def test_dump_from_another_thread
    text = with_scheduler do |scheduler|
      fiber = Fiber.schedule { Thread::Queue.new.pop(timeout: 60) }
      Thread.new { StringIO.new.tap { |io| scheduler.dump(io) }.string }.value.tap { fiber.kill }
    end
    assert_match(/1 live fiber.*waits for queue #<Thread::Queue.*s left\n.*#{Regexp.quote(__FILE__)}:\d+/m, text)
  end

  def test_dump_from_a_trap_handler_shows_a_computing_fiber
    assert_program(<<~RUBY, [], /Object#compute/)
      def compute = (Process.kill(:USR1, $$); nil until $dumped)
      trap(:USR1) { scheduler.dump; $dumped = true }
      Fiber.schedule { compute }
    RUBY
  end

  def test_stats
    needs_method(Fiber, :join)
    with_scheduler do |scheduler|
      scheduler.on_error { nil }
      fibers = [-> { sleep 60 }, -> { pipe.first.read }, -> { sleep 0 }, -> { raise }].map { |work| Fiber.schedule { work.call } }
      assert_equal({ live_fibers: 3, ready_fibers: 1, timers: 1, watches: 1, started_fibers: 4, failed_fibers: 1, switches: 8, offloads: 0 },
                   scheduler.stats.except(:polls, :running_offloads, :spins, :prefetches, :skipped_tries, :batched_reads, :batched_writes))
      Fiber.schedule { Addrinfo.ip("localhost") && sleep(0.001) }.join
      fibers.each(&:kill)
      assert_equal [0, 0, 0, 0, 1], scheduler.stats.values_at(:live_fibers, :timers, :watches, :running_offloads, :offloads)
      assert_operator scheduler.stats[:polls], :>, 0
    end
  end

  def test_a_stall_is_reported_once_from_where_it_happens
    needs_method(Fiber::BuiltinScheduler, :stall_threshold)
    needs_method(Fiber, :join)
    assert_program(<<~RUBY, %w[1 true])
      require "stringio"
      $stderr = StringIO.new
      scheduler.stall_threshold = 0.2
      def hog = (nil while $stderr.string.empty?)
      Fiber.schedule { sleep 0.5; hog; sleep 0.3 }.join
      p $stderr.string.scan("has held the thread").size, $stderr.string.include?("Object#hog")
    RUBY
  end

  def test_stall_threshold_values
    needs_method(Fiber::BuiltinScheduler, :stall_threshold)
    with_scheduler do |scheduler|
      assert_nil scheduler.stall_threshold
      [0, -1, Float::NAN].each { |value| assert_raise(ArgumentError) { scheduler.stall_threshold = value } }
      assert_equal([1.0, nil], [1, nil].map { |value| (scheduler.stall_threshold = value) && scheduler.stall_threshold })
    end
  end

  def test_a_stall_report_switches_to_no_other_fiber
    needs_method(Fiber::BuiltinScheduler, :stall_threshold)
    ["sleep 0.001", "Thread.pass", "Thread::Queue.new.pop(timeout: 0.001)", "IO.pipe.first.wait_readable(0.001)"].each do |wait|
      assert_program(<<~RUBY, %w[computed bystander], message: wait)
        $stderr = Class.new { def write(*) = (#{wait}; $reported = true) }.new
        scheduler.stall_threshold = 0.01
        gate = Thread::Queue.new
        Fiber.schedule { gate.pop; puts "bystander" }
        Fiber.schedule { sleep 0; $reported = false; gate.close; nil until $reported; puts "computed" }
      RUBY
    end
  end
end
