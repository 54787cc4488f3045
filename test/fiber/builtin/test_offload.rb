# frozen_string_literal: true

require_relative "helper"
require "monitor"
require "-test-/builtin_scheduler" if defined?(Fiber::BuiltinScheduler)

class TestBuiltinSchedulerOffload < BuiltinSchedulerTest
  def test_an_extensions_call
    assert_waits(true) do
      reader, writer = pipe
      [-> { Bug::Scheduler.offload(reader.fileno) }, -> { writer.write("x") }]
    end
  end

  def test_a_worker_calls_back_into_ruby
    reader, writer = pipe
    writer.write("x")
    assert_in_fibers([true, ArgumentError]) do
      fiber = Fiber.current
      [Bug::Scheduler.offload(reader.fileno) { sleep(0.001) && Fiber.current == fiber },
       outcome { Bug::Scheduler.offload(reader.fileno) { raise ArgumentError } }]
    end
  end

  def test_a_call_that_catches_its_interrupt_gets_to_clean_up
    assert_like_threads([Timeout::Error, IOError, nil, [:cleaned] * 3]) do
      log = []
      raised, killed = Array.new(2) { start { Bug::Scheduler.careful(log, true) } }
      raised.cancel(IOError)
      killed.kill
      [outcome { Timeout.timeout(0.01) { Bug::Scheduler.careful(log, true) } }, raised.value, killed.value, log]
    end
  end

  def test_timeout_unblocks_a_call_in_place
    assert_like_threads([Timeout::Error, Timeout::Error, [:cleaned], Timeout::Error]) do
      log = []
      [outcome { Timeout.timeout(0.01) { Bug::Scheduler.unmarked(-1, true) } },
       outcome { Timeout.timeout(0.01) { Bug::Scheduler.careful(log, false) } }, log,
       outcome { Timeout.timeout(0.01) { Bug::Scheduler.repeating(1 << 30, false) { nil } } }]
    end
  end

  def test_timeout_unblocks_only_its_own_call
    assert_like_threads([false, Timeout::Error, false]) do
      first = Timeout.timeout(1000) { Bug::Scheduler.unmarked(0, true) }
      timed = start { Timeout.timeout(0.02) { Bug::Scheduler.repeating(1, false) { sleep } } }
      began = now
      last = Bug::Scheduler.unmarked(100, true) || now - began < 0.1
      [first, timed.value, last]
    end
  end

  def test_an_inner_timeout_unblocks_a_call_after_a_later_one_was_set
    assert_like_threads(Timeout::Error) do
      Timeout.timeout(1000) { Bug::Scheduler.unmarked(0, true) || outcome { Timeout.timeout(0.01) { Bug::Scheduler.unmarked(-1, true) } } }
    end
  end

  def test_raise_and_kill_from_another_thread_unblock_a_call_in_place
    assert_like_threads([IOError, nil]) do
      [->(runner) { runner.raise(IOError) }, :kill.to_proc].map do |stop|
        start do
          runner = Fiber.scheduler ? Fiber.current : Thread.current
          Thread.new { sleep(0.01) && stop.call(runner) }
          Bug::Scheduler.unmarked(-1, true)
        end.value
      end
    end
  end

  def test_a_call_sees_its_interrupt_in_place_and_in_a_worker
    assert_like_threads([Timeout::Error] * 2) { [false, true].map { |marked| outcome { Timeout.timeout(0.01) { Bug::Scheduler.watchful(marked) } } } }
  end

  def test_a_wake_up_from_c_ends_an_extensions_mutex_sleep_but_no_wait_for_a_condition
    assert_like_threads([:woken, [false, false]]) do
      mutex = Thread::Mutex.new
      monitor = Monitor.new
      waiters = []
      bystanders = [start { Bug::Scheduler.current_thread && mutex.synchronize { Thread::ConditionVariable.new.wait(mutex) } },
                    start { Bug::Scheduler.current_thread && monitor.synchronize { monitor.new_cond.wait } }]
      sleeper = start { mutex.synchronize { Bug::Scheduler.mutex_sleep(mutex, waiters) && :woken } }
      mutex.synchronize { Bug::Scheduler.wake_thread(waiters.first) }
      [sleeper.value, bystanders.map(&:done?)].tap { bystanders.each(&:kill) }
    end
  end

  def test_a_worker_may_ask_for_its_thread
    assert_program_like_threads(<<~RUBY, ["[Timeout::Error, true]"])
      require "-test-/builtin_scheduler"
      p [outcome { Timeout.timeout(0.01) { Bug::Scheduler.asking } }, Bug::Scheduler.sampled_thread.equal?(Bug::Scheduler.current_thread)]
    RUBY
  end

  { "in_place" => false, "in_a_worker" => true }.each do |place, marked|
    define_method("test_a_second_timeout_reaches_a_call_#{place}") do
      assert_like_threads([EOFError, [IOError]]) do
        log = []
        [outcome { Timeout.timeout(0.4, EOFError) { Timeout.timeout(0.1, IOError) { Bug::Scheduler.patient(log, marked) } } }, log]
      end
    end

    define_method("test_a_kill_reaches_a_call_#{place}_after_a_rescued_timeout") do
      assert_like_threads([nil, [IOError]]) do
        log = []
        call = start do
          runner = Fiber.scheduler ? Fiber.current : Thread.current
          Thread.new do
            sleep 0.01 while log.empty?
            sleep 0.01
            runner.kill
          end
          Timeout.timeout(0.1, IOError) { Bug::Scheduler.patient(log, marked) }
        end
        [call.value, log]
      end
    end
  end

  def test_an_enumerator_may_pause_in_a_callback
    assert_like_threads([1, 2, 3, StopIteration]) do
      count = 0
      numbers = Enumerator.new { |out| Bug::Scheduler.repeating(3, true) { out << (count += 1) } }
      Array.new(4) { outcome { numbers.next } }
    end
  end

  def test_a_call_without_a_block_lets_others_run_in_an_enumerator
    require "zlib"
    text = Random.new(1).bytes(1 << 20)
    assert_equal(true, scheduled { value_after_parking { Enumerator.new { |out| out << Zlib.deflate(text) }.next == Fiber.blocking { Zlib.deflate(text) } } })
  end

  def test_a_timeout_reaches_a_call_that_was_paused_before_it_began
    assert_like_threads([nil, Timeout::Error]) do
      pauses = [nil]
      steps = Enumerator.new { |out| Bug::Scheduler.repeating(1 << 30, true) { out << pauses.pop unless pauses.empty? } }
      [steps.next, outcome { Timeout.timeout(0.01) { steps.next } }]
    end
  end

  def test_an_enumerator_may_be_abandoned_in_a_callback
    assert_program_like_threads(<<~RUBY, %w[200 2])
      require "-test-/builtin_scheduler"
      p Array.new(200) { Enumerator.new { |out| Bug::Scheduler.repeating(2, true) { out << 1 } }.next }.sum
      GC.start
      count = 0
      Bug::Scheduler.repeating(2, true) { count += 1 }
      p count
    RUBY
  end

  # With threads the call goes on, but a child has no worker.
  def test_a_child_forked_in_a_callback_cannot_return_to_the_worker
    assert_program(<<~RUBY, ["can't return to a C function after fork: its worker thread is in the parent process", "true"])
      require "-test-/builtin_scheduler"
      Fiber.schedule do
        pid = nil
        Bug::Scheduler.repeating(1, true) { pid = fork }
        p Process.wait2(pid).last.success?
      rescue ThreadError => error
        puts error.message
      end
    RUBY
  end

  def test_a_callbacks_error_or_jump_ends_the_call
    assert_like_threads([IOError, :broken, %i[raise break plain plain]]) do
      calls = []
      raised = outcome { Bug::Scheduler.repeating(5, true) { (calls << :raise) && raise(IOError) } }
      broken = Bug::Scheduler.repeating(5, true) { break :broken if calls << :break }
      Bug::Scheduler.repeating(2, true) { calls << :plain }
      [raised, broken, calls]
    end
  end

  def test_a_worker_has_its_callers_signal_mask
    assert_like_threads(false) { Bug::Scheduler.blocks_signals? }
  end

  def test_a_callback_may_put_off_its_jump_until_the_call_returns
    assert_program_like_threads(<<~RUBY, ["[IOError, :thrown, :broken, nil]"])
      require "-test-/builtin_scheduler"
      p [outcome { Bug::Scheduler.reporting { raise IOError } }, catch { |tag| Bug::Scheduler.reporting { throw tag, :thrown } },
         Bug::Scheduler.reporting { break :broken }, $!]
    RUBY
  end

  def test_more_calls_than_workers_none_of_them_a_ruby_thread
    assert_in_fibers([[], { true => 100, RuntimeError => 100 }]) do
      reader, writer = pipe
      threads = Thread.list
      calls = Array.new(200) { start { Bug::Scheduler.offload(reader.fileno) } }
      added = (Thread.list - threads).map(&:native_thread_id) - [Thread.current.native_thread_id]
      calls.each_slice(2) { |_, call| call.cancel || call.value }
      writer.write("x")
      [added, calls.map(&:value).tally]
    end
  end

  def test_a_large_buffer_copy_lets_others_run
    assert_in_fibers([false, 100_000_000]) do
      source, target = Array.new(2) { IO::Buffer.new(100_000_000) }
      copying = start { target.copy(source) }
      [copying.done?, copying.value]
    end
  end

  def test_brief_calls_stay_in_place
    scheduler = logging_scheduler
    with_file("text") { |path| scheduled(scheduler) { File.stat(path) && Dir.children(File.dirname(path)) && File.write(path, "x") } }
    assert_not_include scheduler.calls, :blocking_operation_wait
  end

  def test_ruby_work_raises_in_the_fiber_and_can_be_cancelled
    assert_in_fibers([ArgumentError, Timeout::Error, true]) do |scheduler|
      began = unwound = false
      endless = lambda do
        began = true
        sleep
      ensure
        unwound = true
      end
      # The time may be up before the work's thread has begun.
      cancelled = outcome { Timeout.timeout(0.05) { scheduler.blocking_operation_wait(endless) } } until began
      [outcome { scheduler.blocking_operation_wait(-> { raise ArgumentError }) }, cancelled, unwound]
    end
  end
end
