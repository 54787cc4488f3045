# frozen_string_literal: true

require "test/unit"

class TestFiberMutexFree < Test::Unit::TestCase
  def test_locked_mutex_is_collected_after_its_fiber
    # With these, glibc unmaps what is freed, so that reading it is a crash.
    env = { "MALLOC_MMAP_THRESHOLD_" => "0", "MALLOC_TOP_PAD_" => "0" }
    assert_in_out_err([env], <<~RUBY, %w[1000 collected], success: true)
      mutexes = Array.new(1000) { Thread::Mutex.new }
      mutexes.each { |mutex| Fiber.new { mutex.lock }.resume }
      GC.start
      puts mutexes.count(&:locked?)
      mutexes.clear
      GC.start
      puts "collected"
    RUBY
  end
end
