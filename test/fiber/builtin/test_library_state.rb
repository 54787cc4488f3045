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

  def test_what_a_worker_sets_comes_back_for_each_callback_and_after_the_call
    [0, 5].each do |first|
      assert_like_threads([[first, 10], 20, 21, 0]) do
        Bug::Scheduler.key = first
        seen = nil
        last = Bug::Scheduler.replace_key(10) { |before| (seen = [before, Bug::Scheduler.key]) && (Bug::Scheduler.key = 20) && sleep(0.001) }
        [seen, last, Bug::Scheduler.key, start { Bug::Scheduler.key_in_worker }.value]
      end
    end
  end

  def test_values_come_back_from_nested_calls_and_from_one_that_raises
    assert_like_threads([21, 22, IOError, 31]) do
      [Bug::Scheduler.replace_key(10) { Bug::Scheduler.replace_key(20) { nil } }, Bug::Scheduler.key,
       outcome { Bug::Scheduler.replace_key(30) { (Bug::Scheduler.key += 1) && raise(IOError) } }, Bug::Scheduler.key]
    end
  end

  # A library would have freed the one that it replaced.
  def test_the_destructor_gets_only_the_last_value_that_a_worker_set
    assert_program_like_threads(<<~RUBY, ["11"])
      require "-test-/builtin_scheduler"
      start { Bug::Scheduler.key = 1000; Bug::Scheduler.replace_key(10) { nil } }.value
      sleep 0.01 until Bug::Scheduler.destroyed > 0
      p Bug::Scheduler.destroyed
    RUBY
  end

  def test_an_extension_that_loads_others_keeps_its_keys
    omit "needs openssl" unless $LOAD_PATH.resolve_feature_path("openssl.so")
    assert_program_like_threads(<<~RUBY, ["[0, 1]"], env: { "BUG_SCHEDULER_LOADS_OTHERS" => "1" })
      require "-test-/builtin_scheduler"
      Bug::Scheduler.key = 1
      p [start { Bug::Scheduler.key.tap { Bug::Scheduler.key = 2 } }.value, Bug::Scheduler.key]
    RUBY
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
