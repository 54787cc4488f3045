# frozen_string_literal: true

require "test/unit"

class TestFiberStackReuse < Test::Unit::TestCase
  def test_the_next_fiber_finds_its_pages_in_place
    omit "needs Linux" unless RUBY_PLATFORM.include?("linux")
    omit "ASan keeps memory of its own for each stack" if RbConfig::CONFIG.values_at("CC", "CFLAGS", "configure_args").join.include?("sanitize=address")
    # Asks for MADV_DONTNEED, after which each page that is used again faults.
    assert_separately([{ "RUBY_SHARED_FIBER_POOL_FREE_STACKS" => "8" }], <<~RUBY, ignore_stderr: true)
      page_faults = -> { File.read("/proc/self/stat").rpartition(")").last.split[7].to_i }
      fibers = Array.new(4000) { Fiber.new { 1 } }
      before = page_faults.call
      assert_equal fibers.size, fibers.sum(&:resume)
      assert_operator page_faults.call - before, :<, fibers.size / 2
    RUBY
  end
end
