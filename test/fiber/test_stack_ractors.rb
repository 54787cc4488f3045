# frozen_string_literal: true

require "test/unit"

class TestFiberStackRactors < Test::Unit::TestCase
  def test_ractors_share_the_pool
    # MADV_DONTNEED wipes a stack at once, even if another Ractor has just taken it.
    env = RUBY_PLATFORM.include?("linux") ? { "RUBY_SHARED_FIBER_POOL_FREE_STACKS" => "8" } : {}
    assert_separately([env], <<~RUBY, timeout: 60, ignore_stderr: true)
      Warning[:experimental] = false
      ractors = Array.new(4) do
        Ractor.new { 200.times.sum { Array.new(50) { Fiber.new { Fiber.yield || 1 }.tap(&:resume) }.sum(&:resume) } }
      end
      assert_equal [10_000] * 4, ractors.map(&(Ractor.method_defined?(:value) ? :value : :take))
    RUBY
  end
end
