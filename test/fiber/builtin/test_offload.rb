# frozen_string_literal: true

require_relative "helper"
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
      raised, killed = Array.new(2) { start { Bug::Scheduler.careful(log) } }
      raised.cancel(IOError)
      killed.kill
      [outcome { Timeout.timeout(0.01) { Bug::Scheduler.careful(log) } }, raised.value, killed.value, log]
    end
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
      added = Thread.list - threads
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
      unwound = false
      endless = lambda do
        sleep
      ensure
        unwound = true
      end
      [outcome { scheduler.blocking_operation_wait(-> { raise ArgumentError }) },
       outcome { Timeout.timeout(0.05) { scheduler.blocking_operation_wait(endless) } }, unwound]
    end
  end
end
