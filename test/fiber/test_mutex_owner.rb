# frozen_string_literal: true

require "test/unit"

class TestFiberMutexOwner < Test::Unit::TestCase
  def test_thread_releases_what_it_still_holds
    mutexes = Array.new(100) { Thread::Mutex.new }
    Thread.new do
      mutexes.each(&:lock)
      mutexes.sample(50, random: Random.new(1)).each(&:unlock)
      assert_equal 50, mutexes.count(&:owned?)
    end.join
    assert_equal 0, mutexes.count(&:locked?)
  end
end
