# frozen_string_literal: true

require_relative "helper"

class TestBuiltinSchedulerGCPacing < BuiltinSchedulerTest
  # Prints whether 80,000 objects, 16 for each of 5,000 fibers, are allocated between two GCs.
  PROGRAM = <<~RUBY
    gate = Thread::Queue.new
    GC.disable
    count.times { Fiber.schedule { wait.call(gate) } }
    GC.enable
    2.times { GC.start }
    Fiber.schedule do
      counts = Array.new(2) do
        300.times { 5000.times { Object.new } && sleep(0) }
        GC.count
      end
      p((counts.last - counts.first) * 16 <= 300)
      gate.close
    end
  RUBY
  BUSY = "wait = ->(gate) { sleep(0) until gate.closed? }"

  def test_busy_fibers_get_room_between_collections
    assert_program("count = 5000; #{BUSY}\n#{PROGRAM}", %w[true])
  end

  def test_parked_fibers_get_it_too
    assert_program("count = 5000; wait = :pop.to_proc\n#{PROGRAM}", %w[true])
  end

  # The fibers alone get too little. With 100 watches each, they get as much as 5,000 would.
  def test_watches_get_it_too
    { 1 => "false", 100 => "true" }.each do |watches, expected|
      assert_program(<<~RUBY, [expected])
        pipes = Array.new(#{watches}) { IO.pipe }
        count = 400
        wait = ->(_) { IO.select(pipes.map(&:first)) }
        #{PROGRAM}
        Fiber.schedule { gate.pop || pipes.first.last.close }
      RUBY
    end
  end

  def test_a_few_fibers_do_not_grow_the_heap
    assert_program("count = 10; #{BUSY}\n#{PROGRAM}", %w[false])
  end

  # One fiber makes them all. Stale pointers on many stacks would keep some alive, and grow the heap by themselves.
  def test_large_objects_get_no_more_room
    assert_program(<<~RUBY, %w[true])
      # While any size of slot has no page, Ruby lets the heap grow at each GC.
      $kept = [1, 50, 100, 200].map { |size| "x" * size }
      GC.start
      before = GC.stat(:heap_allocated_pages)
      gate = Thread::Queue.new
      5000.times { Fiber.schedule { gate.pop } }
      Fiber.schedule do
        500_000.times { "x" * 500 }
        gate.close
        p((GC.stat(:heap_allocated_pages) - before) * GC::INTERNAL_CONSTANTS[:HEAP_PAGE_SIZE] < 5000 * 9000)
      end
    RUBY
  end
end
