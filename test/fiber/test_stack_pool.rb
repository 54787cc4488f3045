# frozen_string_literal: true

require "test/unit"
require "rbconfig/sizeof"

class TestFiberStackPool < Test::Unit::TestCase
  def test_reused_and_fresh_stacks_are_guarded
    assert_separately([], <<~RUBY, timeout: 60)
      nested = Array.new(100_000).inject([]) { |inner, _| [inner] }
      overflow = -> { Fiber.new { assert_raise(SystemStackError) { nested.hash } }.resume }
      overflow.call
      parked = Array.new(200) { Fiber.new { Fiber.yield }.tap(&:resume) }
      overflow.call
      parked.each(&:resume)
      overflow.call
    RUBY
  end

  def test_guards_take_no_mappings
    kernel = File.exist?("/proc/sys/kernel/osrelease") && File.read("/proc/sys/kernel/osrelease").scan(/\d+/).map(&:to_i)
    omit "needs Linux 6.13" unless kernel && (kernel <=> [6, 13]) >= 0 && RbConfig::SIZEOF["void*"] == 8
    assert_separately([], <<~RUBY)
      before = File.readlines("/proc/self/maps").size
      fibers = Array.new(2000) { Fiber.new { Fiber.yield }.tap(&:resume) }
      assert_operator File.readlines("/proc/self/maps").size - before, :<, fibers.size / 4
    RUBY
  end

  def test_the_pool_outlives_its_fibers_when_all_is_freed_at_exit
    env = { "RUBY_FREE_AT_EXIT" => "1", "MALLOC_PERTURB_" => "165" }
    assert_ruby_status([env, "-W0"], "$parked = Array.new(100) { Fiber.new { Fiber.yield }.tap(&:resume) }")
  end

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
