# frozen_string_literal: true

require_relative "helper"

class TestBuiltinSchedulerJoin < BuiltinSchedulerTest
  def test_an_interrupt_is_collected_like_any_error
    [Interrupt.new, SignalException.new("TERM")].each do |error|
      with_scheduler do
        worker = Fiber.schedule { sleep }
        worker.raise(error)
        assert_same error, assert_raise(error.class) { worker.join }
      end
    end
  end

  def test_value_from_the_main_program_a_fiber_and_another_thread
    collect = -> { [0.02, 0.01, 0].map { |time| Fiber.schedule { sleep(time) && time } } }
    assert_equal([0.02, 0.01, 0], with_scheduler { collect.call.map(&:value) })
    assert_in_fibers([0.02, 0.01, 0]) { collect.call.map(&:value) }
    assert_in_fibers([0.02, 0.01, 0]) { Thread.new(collect.call) { |fibers| fibers.map(&:value) }.value }
  end

  def test_join_waits_for_that_fiber_alone
    with_scheduler do
      endless = Fiber.schedule { sleep }
      brief = Fiber.schedule { sleep 0.01 }
      assert_equal [nil, nil, brief, brief], [endless.join(0), endless.join(0.001), brief.join, brief.join(0)]
      assert_nil Thread.new { endless.join(0.001) }.value
      assert_raise(Timeout::Error) { Timeout.timeout(0.005) { endless.join } }
      assert_nil endless.kill.value
    end
  end

  def test_value_outlives_the_scheduler
    fiber = with_scheduler { Fiber.schedule { sleep(0.001) && +"result" } }
    GC.start
    assert_equal "result", fiber.value
  end

  def test_joining_collects_the_error
    with_scheduler do |scheduler|
      fibers = %w[a b c d].map { |message| Fiber.schedule { raise message } }
      [0, 0, 1].each { |index| assert_raise_with_message(RuntimeError, %w[a b][index]) { fibers[index].value } }
      Fiber.schedule { raise "e" }
      assert_raise_with_message(RuntimeError, "c") { scheduler.close }
      assert_equal 4, fibers.size
    end
    assert_equal(RuntimeError, with_scheduler { outcome { Fiber.schedule { sleep(0.001) && raise }.join } })
  end

  def test_an_error_that_was_garbage_collected_still_fails_close
    with_scheduler do |scheduler|
      first = Fiber.schedule { raise }
      100.times { Fiber.schedule { raise FiberError } }
      outcome { first.join }
      GC.start
      assert_raise(FiberError) { scheduler.close }
    end
  end

  def test_what_cannot_be_joined
    scheduled do
      assert_raise_with_message(FiberError, /itself/) { Fiber.current.join }
      assert_raise_with_message(FiberError, /Fiber.schedule/) { Fiber.new { nil }.value }
      assert_raise(TypeError) { Fiber.schedule { nil }.join("1") }
    end
    with_scheduler { assert_raise_with_message(FiberError, /Fiber.schedule/) { Fiber.current.join } }
  end

  def test_fibers_that_join_each_other_are_a_deadlock
    assert_program("b = nil; a = Fiber.schedule { sleep 0; b.join }; b = Fiber.schedule { a.join }", [], /Deadlock.*waits for fiber/m, status: 1)
  end

  def test_on_error_replaces_the_report_and_collects
    assert_program(<<~RUBY, %w[boom true])
      Thread.abort_on_exception = true
      scheduler.on_error { |error, fiber| sleep 0.001; puts error.message, fiber == Fiber.current }
      Fiber.schedule { raise "boom" }
    RUBY
  end

  def test_a_failing_handler_hides_nothing
    assert_program("scheduler.on_error { raise 'handler' }; Fiber.schedule { raise 'boom' }", [], /boom.*handler/m, status: 1)
    assert_program("scheduler.on_error { exit 4 }; Fiber.schedule { raise 'boom' }", [], status: 4)
  end

  def test_joining_finished_fibers_starves_no_timer
    needs_main_program_waits
    assert_program <<~RUBY, ["stopped"]
      stop = false
      Fiber.schedule { sleep 0.01; stop = true }
      Fiber.schedule {}.join until stop
      puts "stopped"
    RUBY
  end

  def test_signal_cancels_an_error_handler_that_waits
    assert_program <<~RUBY, ["cancelled"], status: :TERM
      scheduler.on_error { begin; sleep; ensure; puts "cancelled"; end }
      Fiber.schedule { raise "failed" }
      Fiber.schedule { sleep 0.01; Process.kill(:TERM, $$) }
      scheduler.run
    RUBY
  end

  def test_polling_a_fiber_lets_it_run
    assert_in_fibers(true) do
      fiber = Fiber.schedule { sleep 0.01 }
      limit = now + 5
      nil until fiber.join(0) || now > limit
      !fiber.alive?
    end
  end

  def test_exit_succeeds_once_the_error_is_collected
    assert_program("Fiber.schedule { raise 'boom' }.join rescue exit", [], /boom/)
  end
end
