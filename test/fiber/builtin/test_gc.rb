# frozen_string_literal: true

require_relative "helper"

class TestBuiltinSchedulerGC < BuiltinSchedulerTest
  # Old, parked fibers come to hold young objects in each way that they can.
  WRITES = <<~'RUBY'
    gates = Array.new(20) { Thread::Queue.new }
    setters, bindings, stores, intact = [], [], [], 0
    gates.each_with_index do |gate, index|
      Fiber.schedule do
        by_block = by_binding = nil
        setters << ->(value) { by_block = value }
        bindings << binding
        stores << (Fiber[:store] = [])
        3.times do |round|
          text = "#{index} #{round}"
          Thread.current[:local] = text.dup
          Fiber[:own] = text.dup
          seen = [text.dup, Enumerator.new { |out| out << [text.dup, gate.pop] }.next, text.dup, gate.pop]
          intact += 1 if [*seen.flatten, by_block, by_binding, Fiber[:store].last, Fiber[:own], Thread.current[:local]].uniq == [text]
        end
      end
    end
    3.times do |round|
      2.times do
        collect.call
        gates.each_with_index do |gate, index|
          setters[index].call("#{index} #{round}")
          bindings[index].local_variable_set(:by_binding, "#{index} #{round}")
          stores[index] << "#{index} #{round}"
          gate << "#{index} #{round}"
        end
        collect.call
        scheduler.yield
      end
    end
    scheduler.run
    p intact
  RUBY

  COLLECTIONS = {
    minor: "4.times { GC.start(full_mark: false); GC.verify_internal_consistency; Array.new(1000) { +'garbage' } }",
    incremental: "GC.start(immediate_mark: false, immediate_sweep: false); Array.new(3000) { +'x' }; GC.verify_internal_consistency",
    compaction: "GC.respond_to?(:compact) ? GC.verify_compaction_references(expand_heap: true, toward: :empty) : GC.start",
    stress: "GC.stress = 1"
  }.freeze

  COLLECTIONS.each do |name, code|
    define_method("test_parked_fibers_survive_#{name}") { assert_program("collect = -> { #{code} }\n#{WRITES}", %w[60]) }
  end

  def test_parked_fibers_survive_with_yjit
    omit "no YJIT" unless defined?(RubyVM::YJIT)
    assert_program("collect = -> { #{COLLECTIONS[:minor]} }\n#{WRITES}", %w[60], env: { "RUBYOPT" => "--yjit-call-threshold=1" })
  end

  def test_fibers_that_only_the_scheduler_knows_survive_their_neighbours
    assert_program(<<~RUBY, %w[300])
      gates = Array.new(300) { Thread::Queue.new }
      intact = 0
      gates.each_slice(30) do |slice|
        slice.each { |gate| Fiber.schedule { intact += 1 if [+"text", gate.pop] == ["text", nil] } }
        GC.start(full_mark: false)
      end
      gates.shuffle(random: Random.new(1)).each_slice(30) do |slice|
        slice.each(&:close)
        scheduler.yield
        GC.start(full_mark: false)
        GC.verify_internal_consistency
      end
      p intact
    RUBY
  end

  def test_finished_and_cancelled_fibers_are_not_kept
    payload = Class.new
    with_scheduler do |scheduler|
      reader, = pipe
      200.times do
        Fiber.schedule { [payload.new, Timeout.timeout(600) { reader.wait_readable(600) }] }.kill
        Fiber.schedule { [payload.new, sleep(0)] }
      end
      scheduler.run
      GC.start
      assert_operator ObjectSpace.each_object(payload).count, :<, 20
    end
  end

  def test_a_wrapped_load_leaves_nothing_behind_in_its_task
    with_file("sleep 0") do |path|
      assert_program(<<~RUBY, %w[main])
        gates = Array.new(2) { Thread::Queue.new }
        10.times { Fiber.schedule { load(#{path.dump}, true) && gates.first.pop.then { Thread.handle_interrupt(Object => :never) { gates.last.pop } } } }
        Fiber.schedule do
          gates.each { |gate| 2.times { sleep(0) && GC.start } && gate.close }
          p eval("self", TOPLEVEL_BINDING)
        end
      RUBY
    end
  end

  def test_abandoned_enumerators_that_hold_a_mutex_are_collected
    assert_program(<<~RUBY, ["true", "[false]", "true"])
      abandon = ->(lock) { Enumerator.new { |out| lock.synchronize { out << 1 } }.next }
      few = -> { GC.start || ObjectSpace.each_object(Fiber).count < 500 }
      locks = Array.new(1000) { Thread::Mutex.new }
      Fiber.schedule { 1000.times { abandon.call(Thread::Mutex.new) } && p(few.call) }
      Fiber.schedule { locks.each(&abandon) && GC.start }
      20.times { Fiber.schedule { 100.times { abandon.call(Thread::Mutex.new) } && GC.start(immediate_sweep: false) } }
      scheduler.run
      p locks.map(&:locked?).uniq, few.call
    RUBY
  end
end
