# frozen_string_literal: true

require "test/unit"

class TestFiberStackVacancy < Test::Unit::TestCase
  def test_vacant_stacks_take_no_memory
    omit "needs Linux" unless RUBY_PLATFORM.include?("linux")
    omit "ASan keeps memory of its own for each stack" if RbConfig::CONFIG.values_at("CC", "CFLAGS", "configure_args").join.include?("sanitize=address")
    # Asks for MADV_DONTNEED, whose effect shows at once.
    assert_separately([{ "RUBY_SHARED_FIBER_POOL_FREE_STACKS" => "8" }], <<~RUBY, ignore_stderr: true)
      resident_pages = -> { File.read("/proc/self/statm").split[1].to_i }
      fibers = Array.new(4000) { Fiber.new { Fiber.yield } }
      before = resident_pages.call
      2.times { fibers.each(&:resume) }
      assert_operator resident_pages.call - before, :<, fibers.size / 2
    RUBY
  end

  def test_the_pool_outlives_its_fibers_when_all_is_freed_at_exit
    env = { "RUBY_FREE_AT_EXIT" => "1", "MALLOC_PERTURB_" => "165" }
    assert_ruby_status([env, "-W0"], "$parked = Array.new(100) { Fiber.new { Fiber.yield }.tap(&:resume) }")
  end
end
