# frozen_string_literal: true

require_relative "helper"

# Prefetching follows pointers from the next few ready tasks, whatever has become of them.
class TestBuiltinSchedulerPrefetch < BuiltinSchedulerTest
  def test_only_many_tasks_are_prefetched
    needs_method(Fiber::BuiltinScheduler, :stats)
    few, many = [100, 600].map do |count|
      with_scheduler do |scheduler|
        count.times { Fiber.schedule { 2.times { sleep 0 } } }
        scheduler.run
        scheduler.stats.fetch(:prefetches)
      end
    end
    assert_equal 0, few
    assert_operator many, :>=, 600
  end

  def test_tasks_in_line_may_be_killed_nested_or_moved
    assert_program(<<~RUBY, %w[true true])
      ran = []
      fibers = Array.new(600) do |index|
        Fiber.schedule do
          index.even? ? 2.times { sleep 0 } : Fiber.new { 2.times { sleep 0 } }.resume
          GC.compact if index % 200 == 0 && GC.respond_to?(:compact)
          fibers[index + 2]&.kill if index % 5 == 0
          ran << index
        end
      end
      scheduler.run
      p ran == (0...600).reject { |index| index % 5 == 2 }
      p !scheduler.respond_to?(:stats) || scheduler.stats.fetch(:prefetches) > 600
    RUBY
  end
end
