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

  def test_old_mutex_is_locked_by_a_root_fiber_that_has_no_object_yet
    assert_in_out_err([], <<~RUBY, %w[consistent], success: true)
      mutex = Thread::Mutex.new
      4.times { GC.start }
      Thread.new do
        mutex.lock
        4.times { GC.start }
        Fiber.current
        GC.verify_internal_consistency
      end.join
      puts "consistent"
    RUBY
  end

  def test_owner_outlives_a_fork_in_another_fiber
    omit "no fork" unless Process.respond_to?(:fork)
    assert_in_out_err([], <<~RUBY, %w[true], success: true)
      mutex = Thread::Mutex.new
      4.times { GC.start }
      child = proc do
        3.times do
          GC.start(full_mark: false)
          $reuse = Array.new(20_000) { "x" * (400 + _1 % 400) }
        end
        GC.start
        exit!(true)
      end
      thread = Thread.new { mutex.synchronize { Fiber.new { Process.wait2(fork(&child)).last }.resume } }
      p thread.value.success?
    RUBY
  end
end
