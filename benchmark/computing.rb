# frozen_string_literal: true

# Usage: ENGINE=name ruby --yjit computing.rb [thread]
# A server that also computes: in a Ruby thread without end, or for each request for /compute, which takes 200 ms alone.
# /speed gives the steps of computation for each second in which any was under way. Prints its port.
require_relative "server"

class Computation
  def initialize
    @steps = @running = @seconds = 0
    @since = nil
  end

  def step = (1..1000).inject(1) { |sum, number| ((sum * 31) + number) % 1_000_003 }

  def run(steps)
    @since = Engine.now if (@running += 1) == 1
    steps.times { step && (@steps += 1) }
    @seconds += Engine.now - @since if (@running -= 1).zero?
  end

  def speed = @steps / (@seconds + (@running.zero? ? 0 : Engine.now - @since))
end

# The best of a few tries, of which the first warms up.
steps = (Array.new(4) { Computation.new.tap { |trial| trial.run(1000) }.speed }.max * 0.2).round
computation = Computation.new
Engine.run do
  Thread.new { computation.run(2**40) } if ARGV == ["thread"]
  Server.run do |request|
    computation.run(steps) if request.start_with?("GET /compute")
    request.start_with?("GET /speed") ? computation.speed.to_s : "hello"
  end
end
