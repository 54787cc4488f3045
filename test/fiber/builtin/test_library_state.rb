# frozen_string_literal: true

require_relative "helper"
require "-test-/builtin_scheduler" if defined?(Fiber::BuiltinScheduler)

class TestBuiltinSchedulerLibraryState < BuiltinSchedulerTest
  def test_each_starts_with_none_and_keeps_its_own
    assert_like_threads([[[0, 1], [0, 2], [0, 3]], 9]) do
      Bug::Scheduler.key = 9
      gate = Thread::Queue.new
      strands = [1, 2, 3].map { |number| start { [Bug::Scheduler.key, (Bug::Scheduler.key = number) && gate.pop && Bug::Scheduler.key] } }
      3.times { gate << true }
      [strands.map(&:value), Bug::Scheduler.key]
    end
  end

  def test_the_main_program_keeps_its_own
    seen = with_scheduler do |scheduler|
      Bug::Scheduler.key = 1
      Fiber.schedule { (Bug::Scheduler.key = 2) && sleep(0) }
      [Bug::Scheduler.key, scheduler.close || Bug::Scheduler.key]
    end
    assert_equal [1, 1], seen
  end

  def test_the_destructor_gets_each_value_once
    assert_program_like_threads(<<~RUBY, ["5050"])
      require "-test-/builtin_scheduler"
      strands = (1..100).map { |number| start { Bug::Scheduler.key = number; number.even? ? sleep : sleep(0.001) } }
      strands.each(&:kill).each(&:value)
      sleep 0.01 until Bug::Scheduler.destroyed >= 5050
      p Bug::Scheduler.destroyed
    RUBY
  end

  def test_a_worker_borrows_the_value_for_one_call
    assert_like_threads([7, 0]) { [start { (Bug::Scheduler.key = 7) && Bug::Scheduler.key_in_worker }.value, start { Bug::Scheduler.key_in_worker }.value] }
  end

  def test_a_forked_child_has_the_value_of_the_one_that_forked
    assert_program_like_threads(<<~RUBY, %w[2 2])
      require "-test-/builtin_scheduler"
      other = start { Bug::Scheduler.key = 1; sleep }
      Bug::Scheduler.key = 2
      Process.wait(fork { p Bug::Scheduler.key })
      other.kill
      p Bug::Scheduler.key
    RUBY
  end
end
