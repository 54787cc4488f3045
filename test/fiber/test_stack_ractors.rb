# frozen_string_literal: true

require "test/unit"

class TestFiberStackRactors < Test::Unit::TestCase
  def test_ractors_share_the_pool
    assert_separately([], <<~RUBY, timeout: 60)
      Warning[:experimental] = false
      ractors = Array.new(4) do
        Ractor.new { 200.times.sum { Array.new(50) { Fiber.new { Fiber.yield || 1 }.tap(&:resume) }.sum(&:resume) } }
      end
      assert_equal [10_000] * 4, ractors.map(&:take)
    RUBY
  end
end
